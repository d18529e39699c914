// The steps of a reduction between hosts, apart from the messages.
//
// The blocks are cut into shards, one for each rank of the job to sum. A shard's courier is the
// rank of this host that sends it to that owner, and gets the result. A rank's cargo is the rows of
// all the shards that it carries, in order. A row holds only as many values as its block has, so
// small tensors send no padding.
#pragma once

#include <span>
#include <vector>

#include "terms.h"

namespace hvdtape {

struct Row {
  std::size_t block, values;
};

using Rows = std::vector<Row>;

Rows rows_of(Blocks& blocks, std::size_t first, std::size_t end);
std::size_t encoded_bytes(std::span<const Row> rows, Format format);

// Cuts rows into so many runs, of about equally many values.
std::vector<Rows> cut_evenly(const Rows& rows, std::size_t runs);

// The rows of the cargo of each of a host's ranks.
std::vector<Rows> cargoes_of(const std::vector<Rows>& shards,
                             std::span<const std::int64_t> couriers, const Group* host);

// Makes this rank's cargo from the sum over its host. With no group, it is alone there.
void scatter(Group* host, const Arithmetic& arithmetic, const std::vector<Rows>& cargoes,
             Blocks& blocks, std::byte* cargo);

// Sums each host's copy of a shard, and divides. The result is encoded in `format`. If that is the
// format of the parts, it may take the place of one.
void sum_parts(const Arithmetic& arithmetic, const Rows& shard,
               std::span<const std::byte* const> parts, Format format, std::byte* result);

// Undoes `scatter`: fills the blocks from the cargoes of all the host's ranks.
void gather(Group* host, Format format, const std::vector<Rows>& cargoes, const std::byte* cargo,
            Blocks& blocks);

}  // namespace hvdtape
