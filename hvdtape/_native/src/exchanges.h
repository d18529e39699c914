// Moves bytes between the ranks of one host. The lengths may differ from rank to rank.
#pragma once

#include <functional>
#include <span>

#include "group.h"

namespace hvdtape {

// Gives the memory for so many bytes, once the ranks know how many come.
using Allocate = std::function<std::byte*(std::size_t)>;

// Joins a few hundred bytes from each rank, equally many from all, in a single round.
void allgather_short(Group& group, std::span<const std::byte> own, std::byte* result);

// Joins the bytes of all ranks. It is a broadcast if only one has any.
void allgather(Group& group, std::span<const std::byte> own, const Allocate& allocate);

// Cuts `whole` into a part for each rank.
std::vector<std::span<const std::byte>> parts_of(std::span<const std::byte> whole,
                                                 std::span<const std::size_t> lengths,
                                                 std::size_t ranks);

// Sends the i-th part of `own` to rank i, and joins the parts that come.
void alltoall(Group& group, std::span<const std::byte> own, std::span<const std::size_t> lengths,
              const Allocate& allocate);

}  // namespace hvdtape
