#include "reductions.h"

#include "signature.h"

namespace hvdtape {
namespace {

using std::size_t;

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

}  // namespace hvdtape
