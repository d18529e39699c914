#include "reductions.h"

#include "signature.h"

namespace hvdtape {
namespace {

using std::size_t;

size_t divided_up(size_t count, size_t divisor) { return (count + divisor - 1) / divisor; }

// This rank's weighted values, and the sums that it makes with its peers'.
class Terms {
 public:
  Terms(const Arithmetic& arithmetic, Format format, Blocks& blocks)
      : arithmetic_(arithmetic),
        kernels_(kernels_for(format, arithmetic.operation)),
        blocks_(blocks) {}

  void encode(size_t block, std::byte* row) {
    const void* values = arithmetic_.factor == 1 ? blocks_.read(block) : own(block);
    prefetch_to_write(row, kernels_.row_bytes);
    kernels_.encode(values, noise_of_row(arithmetic_.seed, block), row);
  }

  // Each peer's term is at `offset` in its box. Valid until the next use.
  void* total(size_t block, const Group& group, const Rounds& rounds, size_t offset) {
    void* values = own(block);
    for (size_t peer = 0; peer < group.size(); ++peer) {
      if (peer == group.rank()) continue;
      prefetch_to_read(rounds.inbox(peer) + offset, kernels_.row_bytes);
      kernels_.combine(rounds.inbox(peer) + offset, values);
    }
    return values;
  }

 private:
  void* own(size_t block) {
    kernels_.weigh(blocks_.read(block), arithmetic_.factor, weighted_.bytes);
    return weighted_.bytes;
  }

  Block weighted_{};
  Arithmetic arithmetic_;
  Kernels kernels_;
  Blocks& blocks_;
};

void encode_result(const Arithmetic& arithmetic, const Kernels& kernels, void* total, size_t block,
                   std::byte* row) {
  if (arithmetic.divisor != 1) kernels.divide(total, arithmetic.divisor);
  prefetch_to_write(row, kernels.row_bytes);
  kernels.encode(total, noise_of_row(~arithmetic.seed, block), row);
}

// Which block each row of each local rank's cargo holds.
class Cargoes {
 public:
  Cargoes(const Shards& shards, size_t ranks) : blocks_each_(shards.blocks_each), shards_(ranks) {
    for (size_t shard = 0; shard < shards.couriers.size(); ++shard) {
      auto& carried = shards_.at(shards.couriers[shard]);
      carried.push_back(shard);
      most_rows_ = std::max(most_rows_, carried.size() * blocks_each_);
    }
  }

  [[nodiscard]] size_t most_rows() const { return most_rows_; }

  // Calls `visit(row, block)` for those of `count` rows from `first` that the cargo has.
  template <class Visit>
  void each(size_t rank, size_t first, size_t count, Visit visit) const {
    const size_t end = std::min(first + count, shards_[rank].size() * blocks_each_);
    for (size_t row = first; row < end; ++row) {
      visit(row, (shards_[rank][row / blocks_each_] * blocks_each_) + (row % blocks_each_));
    }
  }

 private:
  size_t blocks_each_;
  size_t most_rows_ = 0;
  std::vector<std::vector<size_t>> shards_;
};

std::vector<Blocks> blocks_of(const Ownership& pieces, size_t value_bytes) {
  std::vector<Blocks> owned;
  owned.reserve(pieces.size());
  for (const auto& operands : pieces) owned.emplace_back(operands, value_bytes);
  return owned;
}

size_t most_blocks(const std::vector<Blocks>& owned) {
  return std::ranges::max_element(owned, {}, &Blocks::count)->count();
}

// Calls `visit(block, its row)` for each block of a chunk, of which the last may be short.
template <class Visit>
void each_of_chunk(const Blocks& blocks, size_t chunk, size_t rows, Visit visit) {
  const size_t first = chunk * rows;
  for (size_t block = first; block < std::min(first + rows, blocks.count()); ++block) {
    visit(block, block - first);
  }
}

}  // namespace

// A chunk has a part for each rank to sum. It takes three rounds: the terms leave, the sums are
// made, and those are collected. Each round works on three chunks, and so needs only one wait.
void allreduce(Group& group, const Arithmetic& arithmetic, std::vector<Operand> operands) {
  const Kernels kernels = kernels_for(arithmetic.format, arithmetic.operation);
  Blocks blocks(std::move(operands), kernels.value_bytes);
  if (blocks.count() == 0) return;
  Terms terms(arithmetic, arithmetic.format, blocks);
  Rounds rounds(group, signature(Collective::kAllreduce, arithmetic.format, blocks.count()));
  const size_t own = group.rank();
  const size_t size = group.size();
  const size_t slot = rounds.slot_bytes();
  // Sized by the decoded values and not the encoded rows, since both must stay in the cache.
  const size_t part_rows =
      std::min(slot / (kBlock * kernels.value_bytes), divided_up(blocks.count(), size));
  const size_t stride = divided_up(kernels.row_bytes, kCacheLine) * kCacheLine;
  const size_t chunks = divided_up(blocks.count(), part_rows * size);

  // Calls `visit(block, its offset in a slot)` for one rank's part of a chunk.
  const auto each = [&](size_t chunk, size_t rank, auto visit) {
    const size_t first = ((chunk * size) + rank) * part_rows;
    for (size_t block = first; block < std::min(first + part_rows, blocks.count()); ++block) {
      visit(block, (block - first) * stride);
    }
  };
  const auto send_terms = [&](size_t chunk, size_t peer) {
    std::byte* rows = rounds.outbox() + (peer * slot);
    each(chunk, peer, [&](size_t block, size_t at) { terms.encode(block, rows + at); });
  };
  const auto sum = [&](size_t chunk) {
    std::byte* rows = rounds.outbox() + (own * slot);
    each(chunk, own, [&](size_t block, size_t at) {
      void* total = terms.total(block, group, rounds, (own * slot) + at);
      encode_result(arithmetic, kernels, total, block, rows + at);
      blocks.write(block, kernels, rows + at);
    });
  };
  const auto collect = [&](size_t chunk, size_t peer) {
    const std::byte* rows = rounds.inbox(peer) + (peer * slot);
    each(chunk, peer, [&](size_t block, size_t at) { blocks.write(block, kernels, rows + at); });
  };

  for (size_t round = 0; round < chunks + 2; ++round) {
    for (size_t step = 1; step < size; ++step) send_terms(round, (own + step) % size);
    if (round >= 1) {
      rounds.await();
      sum(round - 1);
    }
    for (size_t step = 1; round >= 2 && step < size; ++step)
      collect(round - 2, (own + step) % size);
    if (round <= chunks) rounds.post();
  }
}

void reduce_to_owners(Group& group, const Arithmetic& arithmetic, const Ownership& pieces) {
  const Kernels kernels = kernels_for(arithmetic.format, arithmetic.operation);
  const Kernels unchanged = kernels_for(exact(arithmetic.format), arithmetic.operation);
  std::vector<Blocks> owned = blocks_of(pieces, kernels.value_bytes);
  std::vector<Terms> terms;
  terms.reserve(owned.size());
  for (Blocks& blocks : owned) terms.emplace_back(arithmetic, arithmetic.format, blocks);
  Rounds rounds(group, signature(Collective::kReduce, arithmetic.format, most_blocks(owned)));
  const size_t own = group.rank();
  const size_t slot = rounds.slot_bytes();
  const size_t rows = slot / (kBlock * kernels.value_bytes);
  const size_t stride = divided_up(kernels.row_bytes, kCacheLine) * kCacheLine;
  const size_t chunks = divided_up(most_blocks(owned), rows);
  for (size_t round = 0; round <= chunks; ++round) {
    for (size_t step = 1; step < group.size(); ++step) {
      const size_t peer = (own + step) % group.size();
      each_of_chunk(owned[peer], round, rows, [&](size_t block, size_t row) {
        terms[peer].encode(block, rounds.outbox() + (peer * slot) + (row * stride));
      });
    }
    if (round >= 1) {
      rounds.await();
      each_of_chunk(owned[own], round - 1, rows, [&](size_t block, size_t row) {
        void* total = terms[own].total(block, group, rounds, (own * slot) + (row * stride));
        if (arithmetic.divisor != 1) kernels.divide(total, arithmetic.divisor);
        owned[own].write(block, unchanged, static_cast<const std::byte*>(total));
      });
    }
    if (round < chunks) rounds.post();
  }
}

void share_from_owners(Group& group, const Ownership& pieces) {
  const Kernels words = kernels_for(Format::kInt32, Operation::kSum);
  std::vector<Blocks> owned = blocks_of(pieces, words.value_bytes);
  Rounds rounds(group, signature(Collective::kShare, {}, most_blocks(owned)));
  const size_t own = group.rank();
  const size_t rows = rounds.slot_bytes() * group.size() / words.row_bytes;
  const size_t chunks = divided_up(most_blocks(owned), rows);
  for (size_t round = 0; round <= chunks; ++round) {
    each_of_chunk(owned[own], round, rows, [&](size_t block, size_t row) {
      std::byte* target = rounds.outbox() + (row * words.row_bytes);
      prefetch_to_write(target, words.row_bytes);
      words.encode(owned[own].read(block), 0, target);
    });
    if (round >= 1) rounds.await();
    for (size_t step = 1; round >= 1 && step < group.size(); ++step) {
      const size_t peer = (own + step) % group.size();
      each_of_chunk(owned[peer], round - 1, rows, [&](size_t block, size_t row) {
        owned[peer].write(block, words, rounds.inbox(peer) + (row * words.row_bytes));
      });
    }
    if (round < chunks) rounds.post();
  }
  for (const Operand& piece : pieces[own]) {
    if (piece.result != nullptr) std::copy_n(piece.input, piece.bytes, piece.result);
  }
}

// Within the host the terms travel exactly, so a value is still rounded only twice.
void scatter(Group* group, const Arithmetic& arithmetic, const Shards& shards, Operand operand,
             std::byte* cargo) {
  const Kernels kernels = kernels_for(arithmetic.format, arithmetic.operation);
  Blocks blocks({operand}, kernels.value_bytes);
  if (group == nullptr) {
    Terms terms(arithmetic, arithmetic.format, blocks);
    for (size_t block = 0; block < shards.blocks_each * shards.couriers.size(); ++block) {
      terms.encode(block, cargo + (block * kernels.row_bytes));
    }
    return;
  }
  Terms terms(arithmetic, exact(arithmetic.format), blocks);
  const Cargoes cargoes(shards, group->size());
  Rounds rounds(*group, signature(Collective::kScatter, arithmetic.format, blocks.count()));
  const size_t block_bytes = kBlock * kernels.value_bytes;
  const size_t rows = rounds.slot_bytes() / block_bytes;
  for (size_t first = 0; first < cargoes.most_rows(); first += rows) {
    const auto offset = [&](size_t rank, size_t row) {
      return (rank * rounds.slot_bytes()) + ((row - first) * block_bytes);
    };
    for (size_t peer = 0; peer < group->size(); ++peer) {
      cargoes.each(peer, first, peer == group->rank() ? 0 : rows, [&](size_t row, size_t block) {
        terms.encode(block, rounds.outbox() + offset(peer, row));
      });
    }
    rounds.post();
    rounds.await();
    cargoes.each(group->rank(), first, rows, [&](size_t row, size_t block) {
      kernels.encode(terms.total(block, *group, rounds, offset(group->rank(), row)),
                     noise_of_row(arithmetic.seed, block), cargo + (row * kernels.row_bytes));
    });
  }
}

void sum_parts(const Arithmetic& arithmetic, size_t rows, std::span<const std::byte> parts,
               std::span<std::byte> result) {
  const Kernels kernels = kernels_for(arithmetic.format, arithmetic.operation);
  const size_t part_bytes = rows * kernels.row_bytes;
  Block total;
  for (size_t row = 0; row < rows; ++row) {
    const size_t offset = row * kernels.row_bytes;
    prefetch_to_read(&parts[offset], kernels.row_bytes);
    kernels.decode(&parts[offset], total.bytes);
    for (size_t at = offset + part_bytes; at < parts.size(); at += part_bytes) {
      prefetch_to_read(&parts[at], kernels.row_bytes);
      kernels.combine(&parts[at], total.bytes);
    }
    encode_result(arithmetic, kernels, total.bytes, row, &result[offset]);
    for (size_t at = offset + part_bytes; at < result.size(); at += part_bytes) {
      std::copy_n(&result[offset], kernels.row_bytes, &result[at]);
    }
  }
}

void gather(Group* group, Format format, const Shards& shards, const std::byte* cargo,
            Operand operand) {
  const Kernels kernels = kernels_for(format, Operation::kSum);
  Blocks blocks({operand}, kernels.value_bytes);
  if (group == nullptr) {
    for (size_t block = 0; block < blocks.count(); ++block) {
      blocks.write(block, kernels, cargo + (block * kernels.row_bytes));
    }
    return;
  }
  const Cargoes cargoes(shards, group->size());
  Rounds rounds(*group, signature(Collective::kGather, format, blocks.count()));
  const size_t rows = rounds.slot_bytes() * group->size() / kernels.row_bytes;
  for (size_t first = 0; first < cargoes.most_rows(); first += rows) {
    const auto offset = [&](size_t row) { return (row - first) * kernels.row_bytes; };
    cargoes.each(group->rank(), first, rows, [&](size_t row, size_t /*block*/) {
      std::copy_n(cargo + (row * kernels.row_bytes), kernels.row_bytes,
                  rounds.outbox() + offset(row));
    });
    rounds.post();
    rounds.await();
    for (size_t rank = 0; rank < group->size(); ++rank) {
      cargoes.each(rank, first, rows, [&](size_t row, size_t block) {
        blocks.write(block, kernels, rounds.inbox(rank) + offset(row));
      });
    }
  }
}

}  // namespace hvdtape
