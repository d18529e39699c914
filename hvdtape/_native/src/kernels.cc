// Each kernel is one plain loop, which the compiler vectorizes once for each set of instructions.
// The rows are those of the codecs in Python, which serve GPUs.
#include "kernels.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

#include "error.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace hvdtape {
namespace {

using std::bit_cast;
using std::size_t;
using std::uint32_t;

constexpr uint32_t kMagnitude = 0x7FFFFFFF;
constexpr uint32_t kInfinityBits = 0x7F800000;
constexpr uint32_t kLeastNormalBits = 0x00800000;

template <class T>
T load(const std::byte* row, size_t index) {
  T value;
  std::memcpy(&value, row + (index * sizeof(T)), sizeof(T));
  return value;
}

template <class T>
void store(std::byte* row, size_t index, T value) {
  std::memcpy(row + (index * sizeof(T)), &value, sizeof(T));
}

uint32_t magnitude_bits(float value) { return bit_cast<uint32_t>(value) & kMagnitude; }

// Compared as integers, a NaN is the largest of all.
uint32_t peak_bits(const float* values) {
  uint32_t peak = 0;
  for (size_t i = 0; i < kBlock; ++i) peak = std::max(peak, magnitude_bits(values[i]));
  return peak;
}

float power_of_two(int exponent) { return bit_cast<float>((exponent + 127) << 23); }

float without_denormal(float value) {
  const auto bits = bit_cast<uint32_t>(value);
  return bit_cast<float>((bits & kMagnitude) < kLeastNormalBits ? bits & ~kMagnitude : bits);
}

template <class T>
struct Plain {
  using Value = T;
  static constexpr size_t kRowBytes = kBlock * sizeof(T);

  static void encode(const T* __restrict values, uint32_t /*noise*/, std::byte* __restrict row) {
    for (size_t i = 0; i < kBlock; ++i) store(row, i, values[i]);
  }

  template <class Use>
  static void decode(const std::byte* __restrict row, Use use) {
    for (size_t i = 0; i < kBlock; ++i) use(i, load<T>(row, i));
  }
};

struct Fp16 {
  using Stored = _Float16;
  static Stored narrow(float value) { return static_cast<Stored>(value); }
  static float widen(Stored stored) { return stored; }
};

struct Bf16 {
  using Stored = std::uint16_t;
  static Stored narrow(float value) {
    const auto bits = bit_cast<uint32_t>(without_denormal(value));
    const uint32_t nearest_even = bits + 0x7FFF + ((bits >> 16) & 1);
    return static_cast<Stored>((bits & kMagnitude) > kInfinityBits ? 0x7FC0 : nearest_even >> 16);
  }
  static float widen(Stored stored) { return bit_cast<float>(uint32_t{stored} << 16); }
};

// A 16-bit float for each value, then the exponent of the scale.
template <class Type>
struct Half {
  using Value = float;
  using Stored = typename Type::Stored;
  static constexpr size_t kRowBytes = (kBlock + 1) * 2;

  static void encode(const float* __restrict values, uint32_t /*noise*/,
                     std::byte* __restrict row) {
    // The peak lands in [2^14, 2^15), so it cannot round up to inf.
    const int exponent = std::max(static_cast<int>(peak_bits(values) >> 23) - 127 - 14, -126);
    const float scale = power_of_two(-exponent);
    for (size_t i = 0; i < kBlock; ++i) store(row, i, Type::narrow(values[i] * scale));
    store(row, kBlock, static_cast<std::int16_t>(exponent));
  }

  template <class Use>
  static void decode(const std::byte* __restrict row, Use use) {
    const float scale = power_of_two(load<std::int16_t>(row, kBlock));
    for (size_t i = 0; i < kBlock; ++i) {
      use(i, without_denormal(Type::widen(load<Stored>(row, i)) * scale));
    }
  }
};

// A byte for each value, then the scale as the two bytes of a bfloat16.
struct Int8 {
  using Value = float;
  static constexpr size_t kRowBytes = kBlock + 2;
  static constexpr int kLargest = 126, kInfinity = 127, kNan = -128;

  static void encode(const float* __restrict values, uint32_t noise, std::byte* __restrict row) {
    const uint32_t peak = peak_bits(values);
    // Rounded up, so that the peak fits, and a normal number that times 126 is still finite.
    const auto exact = bit_cast<uint32_t>(bit_cast<float>(peak) / kLargest);
    const uint32_t scale = std::clamp((exact >> 16) + 1, 0x0080U, 0x7C01U);
    const float inverse = 1 / bit_cast<float>(scale << 16);
    for (uint32_t i = 0; i < kBlock; ++i) {
      // Rounding up as often as the fraction says makes the expected error zero.
      const auto walk = static_cast<std::int32_t>((noise + (i * 0x9E3779B9)) >> 8);
      float code = std::floor((values[i] * inverse) + (static_cast<float>(walk) * 0x1p-24F));
      code = code > -kLargest ? code : -kLargest;  // Also for NaN, which no integer can hold.
      code = code < kLargest ? code : kLargest;
      store(row, i, static_cast<std::int8_t>(code));
    }
    for (size_t i = 0; peak >= kInfinityBits && i < kBlock; ++i) {
      if (std::isnan(values[i])) store<std::int8_t>(row, i, kNan);
      if (std::isinf(values[i])) store<std::int8_t>(row, i, values[i] > 0 ? kInfinity : -kInfinity);
    }
    store(row, kBlock, static_cast<std::uint8_t>(scale >> 8));
    store(row, kBlock + 1, static_cast<std::uint8_t>(scale ^ 0x80));
  }

  template <class Use>
  static void decode(const std::byte* __restrict row, Use use) {
    using Limits = std::numeric_limits<float>;
    const uint32_t high = load<std::uint8_t>(row, kBlock);
    const uint32_t low = load<std::uint8_t>(row, kBlock + 1) ^ 0x80U;
    const auto scale = bit_cast<float>((high << 24) | (low << 16));
    for (size_t i = 0; i < kBlock; ++i) {
      const auto code = static_cast<float>(load<std::int8_t>(row, i));
      const float special = code == kNan ? Limits::quiet_NaN() : Limits::infinity();
      use(i, code * (std::abs(code) > kLargest ? special : scale));
    }
  }
};

template <Operation kOperation, class T>
T combined(T total, T value) {
  if constexpr (kOperation == Operation::kMin || kOperation == Operation::kMax) {
    const bool wins = kOperation == Operation::kMin ? value < total : value > total;
    if constexpr (std::is_floating_point_v<T>) return wins || std::isnan(value) ? value : total;
    return wins ? value : total;
  } else if constexpr (std::is_signed_v<T> && std::is_integral_v<T>) {
    return static_cast<T>(combined<kOperation, std::make_unsigned_t<T>>(total, value));  // Wraps.
  } else {
    return kOperation == Operation::kSum ? total + value : total * value;
  }
}

template <class T>
void weigh(const void* from, float factor, void* to) {
  const auto* __restrict values = static_cast<const T*>(from);
  auto* __restrict weighted = static_cast<T*>(to);
  if (factor == 0) {
    std::fill_n(weighted, kBlock, T{});
  } else if (factor == 1 || std::is_integral_v<T>) {
    for (size_t i = 0; i < kBlock; ++i) weighted[i] = values[i];
  } else {
    for (size_t i = 0; i < kBlock; ++i) weighted[i] = values[i] * static_cast<T>(factor);
  }
}

template <class T>
void divide(void* block, std::int64_t whole) {
  auto* values = static_cast<T*>(block);
  const auto divisor = static_cast<T>(whole);
  for (size_t i = 0; i < kBlock; ++i) {
    // Integers round down, as TensorFlow's do.
    if constexpr (std::is_integral_v<T>) {
      values[i] = (values[i] / divisor) - (values[i] % divisor < 0 ? 1 : 0);
    } else {
      values[i] /= divisor;
    }
  }
}

template <class Codec>
void encode(const void* values, uint32_t noise, std::byte* row) {
  Codec::encode(static_cast<const typename Codec::Value*>(values), noise, row);
}

template <class Codec>
void decode(const std::byte* __restrict row, void* __restrict block) {
  auto* values = static_cast<typename Codec::Value*>(block);
  Codec::decode(row, [values](size_t i, auto value) { values[i] = value; });
}

template <class Codec, Operation kOperation>
void combine(const std::byte* __restrict row, void* __restrict block) {
  auto* total = static_cast<typename Codec::Value*>(block);
  Codec::decode(
      row, [total](size_t i, auto value) { total[i] = combined<kOperation>(total[i], value); });
}

struct Portable {
  template <auto kKernel, class... Arguments>
  [[gnu::flatten]] static void run(Arguments... arguments) {
    kKernel(arguments...);
  }
};

#ifdef __x86_64__
struct Avx2 {
  template <auto kKernel, class... Arguments>
  [[gnu::flatten, gnu::target("avx2,f16c")]] static void run(Arguments... arguments) {
    kKernel(arguments...);
  }
};

struct Avx512 {
  template <auto kKernel, class... Arguments>
  [[gnu::flatten, gnu::target("avx512f,avx512bw,avx512vl,f16c")]] static void run(
      Arguments... arguments) {
    kKernel(arguments...);
  }
};

Instructions find_instructions() {
  const auto has = [](unsigned found, unsigned wanted) { return (found & wanted) == wanted; };
  unsigned a = 0, b = 0, c = 0, d = 0;
  __get_cpuid(1, &a, &b, &c, &d);
  if (!has(c, bit_OSXSAVE | bit_AVX | bit_F16C)) return Instructions::kPortable;
  unsigned saved_registers = 0;  // NOLINT(misc-const-correctness)
  asm("xgetbv" : "=a"(saved_registers), "=d"(d) : "c"(0));
  b = 0;
  __get_cpuid_count(7, 0, &a, &b, &c, &d);
  if (has(saved_registers, 0xE6) && has(b, bit_AVX512F | bit_AVX512BW | bit_AVX512VL)) {
    return Instructions::kAvx512;
  }
  return has(saved_registers, 0x6) && has(b, bit_AVX2) ? Instructions::kAvx2
                                                       : Instructions::kPortable;
}
#else
using Avx2 = Portable;
using Avx512 = Portable;

Instructions find_instructions() { return Instructions::kPortable; }
#endif

template <class Target, class Codec, Operation kOperation = Operation::kSum>
Kernels table() {
  using Value = typename Codec::Value;
  return {.value_bytes = sizeof(Value),
          .row_bytes = Codec::kRowBytes,
          .weigh = Target::template run<weigh<Value>>,
          .divide = Target::template run<divide<Value>>,
          .encode = Target::template run<encode<Codec>>,
          .decode = Target::template run<decode<Codec>>,
          .combine = Target::template run<combine<Codec, kOperation>>};
}

template <class Target, class T>
Kernels plain_table(Operation operation) {
  switch (operation) {
    case Operation::kSum: return table<Target, Plain<T>>();
    case Operation::kMin: return table<Target, Plain<T>, Operation::kMin>();
    case Operation::kMax: return table<Target, Plain<T>, Operation::kMax>();
    case Operation::kProduct: return table<Target, Plain<T>, Operation::kProduct>();
  }
  throw Error(Code::kInternal, "There is no such operation.");
}

template <class Target>
Kernels table_of(Format format, Operation operation) {
  switch (format) {
    case Format::kFloat32: return plain_table<Target, float>(operation);
    case Format::kFloat64: return plain_table<Target, double>(operation);
    case Format::kInt32: return plain_table<Target, std::int32_t>(operation);
    case Format::kInt64: return plain_table<Target, std::int64_t>(operation);
    case Format::kFp16: return table<Target, Half<Fp16>>();
    case Format::kBf16: return table<Target, Half<Bf16>>();
    case Format::kInt8: return table<Target, Int8>();
  }
  throw Error(Code::kInternal, "There is no such format.");
}

}  // namespace

Instructions best_instructions() {
  static const Instructions best = find_instructions();
  return best;
}

Kernels kernels_for(Format format, Operation operation, Instructions instructions) {
  if (instructions == Instructions::kAvx512) return table_of<Avx512>(format, operation);
  if (instructions == Instructions::kAvx2) return table_of<Avx2>(format, operation);
  return table_of<Portable>(format, operation);
}

}  // namespace hvdtape
