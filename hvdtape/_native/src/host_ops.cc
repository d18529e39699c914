#include "host_ops.h"

#include <algorithm>
#include <utility>

#include "groups.h"
#include "reductions.h"

namespace hvdtape {
namespace {

using std::int64_t;
using std::size_t;

struct Exchange {
  int64_t ledger, group;

  [[nodiscard]] Ledger::Waiting waiting() const { return Ledger::Waiting(find<Ledger>(ledger)); }
};

struct Reduction : Exchange {
  // The salt tells apart ranks, and the messages of a call. The slot pairs a start with its end.
  int64_t format, operation, divisor, salt, slot;

  [[nodiscard]] Arithmetic arithmetic(float factor) const {
    const auto calls = static_cast<std::uint32_t>(find<Ledger>(ledger)->totals().calls_ended);
    return {.format = static_cast<Format>(format),
            .operation = static_cast<Operation>(operation),
            .factor = factor,
            .divisor = divisor,
            .seed = scramble(calls) + static_cast<std::uint32_t>(salt)};
  }

  // An average leaves out the ranks that have joined.
  [[nodiscard]] Arithmetic among_active(float factor) const {
    return arithmetic(divisor > 1 ? factor * find<Ledger>(ledger)->join_factor : factor);
  }
};

std::vector<Operand> results_in_place(Frame& frame, size_t first_input) {
  std::vector<Operand> operands;
  for (size_t index = 1; index < frame.result_count(); ++index) {
    operands.push_back(frame.in_place(first_input + index - 1, index));
  }
  return operands;
}

Allocate into_result(Frame& frame) {
  return [&frame](size_t bytes) { return frame.result(1, bytes).data(); };
}

// Where a piece lies in a whole tensor, and in the part that its owner has, in bytes. An op may
// lack the whole, and has the part only on the owner.
struct Piece {
  int64_t owner, whole, part, bytes, start, offset;
};

// Results have the size that their pieces reach.
std::vector<std::span<std::byte>> allocate_results(Frame& frame, std::span<const Piece> pieces,
                                                   int64_t Piece::* tensor,
                                                   int64_t Piece::* start) {
  std::vector<int64_t> sizes(frame.result_count() - 1);
  for (const Piece& piece : pieces) {
    if (piece.*tensor < 0) continue;
    int64_t& size = sizes.at(piece.*tensor);
    size = std::max(size, piece.*start + piece.bytes);
  }
  std::vector<std::span<std::byte>> results;
  results.reserve(sizes.size());
  for (const int64_t size : sizes) results.push_back(frame.result(results.size() + 1, size));
  return results;
}

const std::byte* within_input(Frame& frame, int64_t index, int64_t start, int64_t bytes) {
  const auto values = frame.input(index);
  if (std::cmp_greater(start + bytes, values.size())) {
    throw Error(Code::kInternal, "A piece does not fit its tensor.");
  }
  return values.data() + start;
}

// The pieces of a reduction to owners, with the wholes and the parts that this op has of them.
Ownership owned_pieces(Frame& frame, size_t ranks) {
  const auto pieces = view<Piece>(after_settings<Reduction>(frame));
  const bool has_wholes = frame.input_count() > 2;
  const bool has_parts = frame.result_count() > 1;
  std::vector<std::span<std::byte>> parts;
  if (has_parts) parts = allocate_results(frame, pieces, &Piece::part, &Piece::offset);
  Ownership owned(ranks);
  for (const auto& [owner, whole, part, bytes, first, offset] : pieces) {
    owned.at(owner).push_back(
        {.input = has_wholes ? within_input(frame, whole + 3, first, bytes) : nullptr,
         .result = has_parts && part >= 0 ? parts[part].data() + offset : nullptr,
         .bytes = static_cast<size_t>(bytes)});
  }
  return owned;
}

// Each owner's courier follows these settings, and then the number of values in each tensor. A
// tensor starts at a whole block of its bucket. A group of zero is none.
struct Carrying : Reduction {
  int64_t rank, ranks;
};

class Bucket {
 public:
  Bucket(Frame& frame, Operand whole) : settings(start<Carrying>(frame)), blocks({}, 1) {
    const auto words = view<int64_t>(after_settings<Carrying>(frame));
    const size_t width = value_bytes(format());
    std::vector<Operand> tensors;
    size_t offset = 0;
    for (const size_t values : words.subspan(settings.ranks)) {
      tensors.push_back({.input = whole.input != nullptr ? whole.input + offset : nullptr,
                         .result = whole.result != nullptr ? whole.result + offset : nullptr,
                         .bytes = values * width});
      offset += divided_up(values, kBlock) * kBlock * width;
    }
    blocks = Blocks(std::move(tensors), width);
    if (settings.group != 0) host = find<Group>(settings.group);
    shards = cut_evenly(rows_of(blocks, 0, blocks.count()), settings.ranks);
    cargoes = cargoes_of(shards, words.first(settings.ranks), host.get());
  }

  [[nodiscard]] Format format() const { return static_cast<Format>(settings.format); }
  [[nodiscard]] size_t cargo_bytes() const {
    return encoded_bytes(cargoes[host ? host->rank() : 0], format());
  }

  Carrying settings;
  Blocks blocks;
  std::shared_ptr<Group> host;
  std::vector<Rows> shards, cargoes;
};

Operand to_read(std::span<const std::byte> values) {
  return {.input = values.data(), .result = nullptr, .bytes = values.size()};
}

}  // namespace

void reduce_tensors(Frame& frame) {
  const auto reduction = start<Reduction>(frame);
  const Arithmetic arithmetic = reduction.among_active(read<float>(frame, 2));
  const auto operands = results_in_place(frame, 3);
  const auto waiting = reduction.waiting();
  with_group(reduction.group, [&](auto& group) { allreduce(group, arithmetic, operands); });
}

void start_reduction(Frame& frame) {
  const auto reduction = start<Reduction>(frame);
  std::vector<Operand> operands;
  for (size_t index = 3; index < frame.input_count(); ++index) {
    operands.push_back(to_read(frame.input(index)));
  }
  const auto waiting = reduction.waiting();
  find<Ledger>(reduction.ledger)->count_launch();
  find<MpiGroup>(reduction.group)
      ->start(reduction.slot, reduction.among_active(read<float>(frame, 2)), operands, false);
}

void await_reduction(Frame& frame) {
  const auto reduction = start<Reduction>(frame);
  const auto waiting = reduction.waiting();
  find<MpiGroup>(reduction.group)->done(reduction.slot, results_in_place(frame, 2));
}

void reduce_parts(Frame& frame) {
  const auto reduction = start<Reduction>(frame);
  const auto group = find<Group>(reduction.group);
  const auto waiting = reduction.waiting();
  reduce_to_owners(*group, reduction.arithmetic(read<float>(frame, 2)),
                   owned_pieces(frame, group->size()));
}

void start_parts(Frame& frame) {
  const auto reduction = start<Reduction>(frame);
  const auto group = find<MpiGroup>(reduction.group);
  const auto waiting = reduction.waiting();
  find<Ledger>(reduction.ledger)->count_launch();
  group->start(reduction.slot, reduction.arithmetic(read<float>(frame, 2)),
               owned_pieces(frame, group->size()));
}

void await_parts(Frame& frame) {
  const auto reduction = start<Reduction>(frame);
  const auto group = find<MpiGroup>(reduction.group);
  const auto waiting = reduction.waiting();
  group->done(reduction.slot, joined(owned_pieces(frame, group->size())));
}

void share_parts(Frame& frame) {
  const auto exchange = start<Exchange>(frame);
  const auto group = find<Group>(exchange.group);
  const auto pieces = view<Piece>(after_settings<Exchange>(frame));
  const auto wholes = allocate_results(frame, pieces, &Piece::whole, &Piece::start);
  Ownership owned(group->size());
  for (const auto& [owner, whole, part, bytes, first, offset] : pieces) {
    owned.at(owner).push_back(
        {.input = part < 0 ? nullptr : within_input(frame, part + 2, offset, bytes),
         .result = whole < 0 ? nullptr : wholes[whole].data() + first,
         .bytes = static_cast<size_t>(bytes)});
  }
  const auto waiting = exchange.waiting();
  share_from_owners(*group, owned);
}

void gather_values(Frame& frame) {
  const auto exchange = start<Exchange>(frame);
  const auto waiting = exchange.waiting();
  with_group(exchange.group,
             [&](auto& group) { allgather(group, frame.input(2), into_result(frame)); });
}

void swap_values(Frame& frame) {
  const auto exchange = start<Exchange>(frame);
  const auto waiting = exchange.waiting();
  with_group(exchange.group, [&](auto& group) {
    alltoall(group, frame.input(2), view<size_t>(frame.input(3)), into_result(frame));
  });
}

void make_cargo(Frame& frame) {
  Bucket bucket(frame, to_read(frame.input(3)));
  scatter(bucket.host.get(), bucket.settings.arithmetic(read<float>(frame, 2)), bucket.cargoes,
          bucket.blocks, frame.result(1, bucket.cargo_bytes()).data());
}

void sum_shard(Frame& frame) {
  const Bucket bucket(frame, {});
  const Rows& shard = bucket.shards.at(bucket.settings.rank);
  const size_t bytes = encoded_bytes(shard, bucket.format());
  const auto received = frame.input(2);
  const auto copies = frame.result(1, read<int64_t>(frame, 3) * bytes);
  std::vector<const std::byte*> parts;
  for (size_t at = 0; at < received.size(); at += bytes) parts.push_back(&received[at]);
  sum_parts(bucket.settings.arithmetic(1), shard, parts, bucket.format(), copies.data());
  for (size_t at = bytes; at < copies.size(); at += bytes) {
    std::copy_n(copies.data(), bytes, &copies[at]);
  }
}

void unload_cargo(Frame& frame) {
  Bucket bucket(frame, frame.in_place(3, 1));
  const auto cargo = frame.input(2);
  if (cargo.size() != bucket.cargo_bytes()) throw Error(Code::kAborted, kOutOfStep);
  gather(bucket.host.get(), bucket.format(), bucket.cargoes, cargo.data(), bucket.blocks);
}

}  // namespace hvdtape
