// What is done to one block of values while it is in the cache.
#pragma once

#include <cstddef>
#include <cstdint>

namespace hvdtape {

// How many values have one scale. An encoded block is a row.
constexpr std::size_t kBlock = 256;
constexpr std::size_t kLargestRow = kBlock * sizeof(double);

// The first four travel as they are. The others hold float32 values, and are only summed.
enum class Format : std::uint8_t { kFloat32, kFloat64, kInt32, kInt64, kFp16, kBf16, kInt8 };
enum class Operation : std::uint8_t { kSum, kMin, kMax, kProduct };
enum class Instructions : std::uint8_t { kPortable, kAvx2, kAvx512 };

// Values need their type's alignment, and rows none. No two arguments may overlap.
struct Kernels {
  std::size_t value_bytes;
  std::size_t row_bytes;
  // A factor of zero gives zero, also for NaN. Integers are only kept or dropped.
  void (*weigh)(const void* values, float factor, void* weighted);
  void (*divide)(void* values, std::int64_t divisor);
  // Only int8 uses the noise, which comes from `noise_of_row`.
  void (*encode)(const void* values, std::uint32_t noise, std::byte* row);
  // Gives the same bits with any instructions, and whether or not the thread flushes denormals.
  void (*decode)(const std::byte* row, void* values);
  void (*combine)(const std::byte* row, void* total);
};

Instructions best_instructions();
Kernels kernels_for(Format format, Operation operation,
                    Instructions instructions = best_instructions());

inline std::size_t value_bytes(Format format) {
  return kernels_for(format, Operation::kSum).value_bytes;
}

// The format that holds the values of `format` unchanged.
constexpr Format exact(Format format) { return format < Format::kFp16 ? format : Format::kFloat32; }

constexpr std::uint32_t scramble(std::uint32_t value) {
  value = (value ^ (value >> 15)) * 0x85EBCA6B;
  value = (value ^ (value >> 15)) * 0xC2B2AE35;
  return value ^ (value >> 16);
}

constexpr std::uint32_t noise_of_row(std::uint32_t seed, std::size_t row) {
  return scramble(static_cast<std::uint32_t>(row) + scramble(seed));
}

}  // namespace hvdtape
