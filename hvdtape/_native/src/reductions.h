// Reductions of tensors in host memory. One rank works out each block's result, and all decode
// its row, so all get the same bits.
#pragma once

#include <span>
#include <vector>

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

// A whole reduction among the ranks of one host.
void allreduce(Group& group, const Arithmetic& arithmetic, std::vector<Operand> operands);

// For each rank, the pieces of tensors that it owns.
using Ownership = std::vector<std::vector<Operand>>;

// An allreduce's first half. All pieces need an input, and this rank's own a result.
void reduce_to_owners(Group& group, const Arithmetic& arithmetic, const Ownership& pieces);

// Its second half, which keeps every bit. This rank's own pieces need an input, and may have a
// result. All others need one.
void share_from_owners(Group& group, const Ownership& pieces);

// Between hosts, the blocks are cut into equal shards, one for each rank of the job to sum.
// A shard's courier is the rank of this host that sends it there and gets the result. A rank's
// cargo is the rows of all the shards that it carries, in order.
struct Shards {
  std::size_t blocks_each;
  std::span<const std::int64_t> couriers;
};

// Makes this rank's cargo from the sum over its host. With no group, it is alone there.
void scatter(Group* group, const Arithmetic& arithmetic, const Shards& shards, Operand operand,
             std::byte* cargo);

// `parts` holds each host's rows of one shard. Fills `result` with copies of their sum.
void sum_parts(const Arithmetic& arithmetic, std::size_t rows, std::span<const std::byte> parts,
               std::span<std::byte> result);

// Undoes `scatter`: fills the operand from the cargoes of all the host's ranks.
void gather(Group* group, Format format, const Shards& shards, const std::byte* cargo,
            Operand operand);

}  // namespace hvdtape
