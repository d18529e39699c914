// The arithmetic that all reductions in host memory share.
#pragma once

#include "blocks.h"
#include "group.h"

namespace hvdtape {

struct Arithmetic {
  Format format;
  Operation operation;
  // This rank's values are multiplied by the factor, and the sum is divided by the divisor.
  float factor;
  std::int64_t divisor;
  std::uint32_t seed;
};

// For each rank, the pieces of tensors that it owns.
using Ownership = std::vector<std::vector<Operand>>;

inline std::vector<Operand> joined(const Ownership& pieces) {
  std::vector<Operand> all;
  for (const auto& owned : pieces) all.insert(all.end(), owned.begin(), owned.end());
  return all;
}

// This rank's weighted values, and the sums that it makes with those of its host's other ranks.
class Terms {
 public:
  Terms(const Arithmetic& arithmetic, Format format, Blocks& blocks)
      : arithmetic_(arithmetic),
        kernels_(kernels_for(format, arithmetic.operation)),
        blocks_(blocks) {}

  void encode(std::size_t block, std::byte* row) {
    const void* values = arithmetic_.factor == 1 ? blocks_.read(block) : own(block);
    prefetch_to_write(row, kernels_.row_bytes);
    kernels_.encode(values, noise_of_row(arithmetic_.seed, block), row);
  }

  // Each peer's term is at `offset` in its box. Valid until the next use.
  void* total(std::size_t block, const Group& group, const Rounds& rounds, std::size_t offset) {
    void* values = own(block);
    for (std::size_t peer = 0; peer < group.size(); ++peer) {
      if (peer == group.rank()) continue;
      prefetch_to_read(rounds.inbox(peer) + offset, kernels_.row_bytes);
      kernels_.combine(rounds.inbox(peer) + offset, values);
    }
    return values;
  }

 private:
  void* own(std::size_t block) {
    kernels_.weigh(blocks_.read(block), arithmetic_.factor, weighted_.bytes);
    return weighted_.bytes;
  }

  Block weighted_{};
  Arithmetic arithmetic_;
  Kernels kernels_;
  Blocks& blocks_;
};

inline void encode_result(const Arithmetic& arithmetic, const Kernels& kernels, void* total,
                          std::size_t block, std::byte* row) {
  if (arithmetic.divisor != 1) kernels.divide(total, arithmetic.divisor);
  prefetch_to_write(row, kernels.row_bytes);
  kernels.encode(total, noise_of_row(~arithmetic.seed, block), row);
}

}  // namespace hvdtape
