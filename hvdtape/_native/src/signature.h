#pragma once

#include "kernels.h"

namespace hvdtape {

enum class Collective : std::uint8_t {
  kAllreduce,
  kScatter,
  kGather,
  kAllgather,
  kShortAllgather,
  kAlltoall,
  kReduce,
  kShare
};

// All that decides how many rounds a collective has, and what its boxes hold.
constexpr std::uint64_t signature(Collective collective, Format format = {},
                                  std::size_t blocks = 0) {
  return (blocks << 16) | (static_cast<std::uint64_t>(format) << 8) |
         static_cast<std::uint64_t>(collective);
}

}  // namespace hvdtape
