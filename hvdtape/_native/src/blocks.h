// Tensors as one run of blocks. Each starts a new block, so no two have one scale.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "kernels.h"
#include "prefetch.h"

namespace hvdtape {

constexpr std::size_t divided_up(std::size_t count, std::size_t divisor) {
  return (count + divisor - 1) / divisor;
}

// The result may be the input's own memory. Either is null if it is not used.
struct Operand {
  const std::byte* input;
  std::byte* result;
  std::size_t bytes;
};

struct alignas(64) Block {
  std::byte bytes[kLargestRow];
};

class Blocks {
 public:
  Blocks(std::vector<Operand> operands, std::size_t value_bytes)
      : operands_(std::move(operands)), block_bytes_(kBlock * value_bytes), starts_(1) {
    for (const Operand& operand : operands_) {
      starts_.push_back(starts_.back() + divided_up(operand.bytes, block_bytes_));
    }
  }

  [[nodiscard]] std::size_t count() const { return starts_.back(); }
  [[nodiscard]] std::size_t first_of(std::size_t operand) const { return starts_[operand]; }
  // Only a tensor's last block has fewer than kBlock.
  std::size_t values_in(std::size_t block) { return find(block).bytes * kBlock / block_bytes_; }

  // Valid until the next use. What lies beyond a tensor's end, or beyond all, reads as zeros.
  const void* read(std::size_t block) {
    const Operand part = find(block);
    prefetch_to_read(part.input, part.bytes);
    if (part.bytes == block_bytes_) return part.input;
    std::fill(std::copy_n(part.input, part.bytes, partial_.bytes), partial_.bytes + block_bytes_,
              std::byte{});
    return partial_.bytes;
  }

  void write(std::size_t block, const Kernels& kernels, const std::byte* row) {
    const Operand part = find(block);
    prefetch_to_read(row, kernels.row_bytes);
    const bool is_whole = part.bytes == block_bytes_;
    kernels.decode(row, is_whole ? part.result : partial_.bytes);
    if (!is_whole) std::copy_n(partial_.bytes, part.bytes, part.result);
  }

 private:
  Operand find(std::size_t block) {
    if (block >= count()) return {};
    if (block < starts_[last_] || block >= starts_[last_ + 1]) {
      last_ = std::ranges::upper_bound(starts_, block) - starts_.begin() - 1;
    }
    const Operand& operand = operands_[last_];
    const std::size_t offset = (block - starts_[last_]) * block_bytes_;
    return {.input = operand.input != nullptr ? operand.input + offset : nullptr,
            .result = operand.result != nullptr ? operand.result + offset : nullptr,
            .bytes = std::min(block_bytes_, operand.bytes - offset)};
  }

  Block partial_{};
  std::vector<Operand> operands_;
  std::size_t block_bytes_;
  std::vector<std::size_t> starts_;
  std::size_t last_ = 0;
};

}  // namespace hvdtape
