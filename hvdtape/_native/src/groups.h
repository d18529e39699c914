// Lets one op serve both kinds of group in host memory.
#pragma once

#include "mpi_group.h"
#include "registry.h"

namespace hvdtape {

inline void allgather_short(MpiGroup& group, std::span<const std::byte> own, std::byte* result) {
  group.allgather_short(own, result);
}

inline void allgather(MpiGroup& group, std::span<const std::byte> own, const Allocate& allocate) {
  group.allgather(own, allocate);
}

inline void alltoall(MpiGroup& group, std::span<const std::byte> own,
                     std::span<const std::size_t> lengths, const Allocate& allocate) {
  group.alltoall(own, lengths, allocate);
}

inline void allreduce(MpiGroup& group, const Arithmetic& arithmetic,
                      std::vector<Operand> operands) {
  constexpr std::int64_t kOwnSlot = -1;
  group.start(kOwnSlot, arithmetic, operands, true);
  group.done(kOwnSlot, std::move(operands));
}

// Calls `work` with the `MpiGroup` or the `Group` that has this number.
template <class Work>
void with_group(std::int64_t number, Work work) {
  if (const auto group = Registry<MpiGroup>::instance().look_up(number)) {
    work(*group);
  } else {
    work(*find<Group>(number));
  }
}

}  // namespace hvdtape
