#include "ops.h"

#include <atomic>
#include <string>
#include <utility>

#include "exchanges.h"
#include "nccl_ops.h"
#include "reductions.h"
#include "registry.h"

namespace hvdtape {
namespace {

using std::int64_t;
using std::size_t;

constexpr size_t kLongestError = 1 << 16;
std::atomic<Review> python_review;

struct Wait {
  int64_t ledger, name, begins_call;
  Header::Identity identity;
};

// Results: a ticket, and this rank's header.
void begin(Frame& frame) {
  const auto wait = start<Wait>(frame);
  const auto ledger = find<Ledger>(wait.ledger);
  frame.ticket_result(1, ledger, ledger->begin_wait(wait.name, wait.begins_call != 0));
  const Header header = ledger->header(wait.identity);
  std::memcpy(frame.result(2, sizeof header).data(), &header, sizeof header);
}

// Input: the ticket.
void mark(Frame& frame) {
  find<Ledger>(start<int64_t>(frame))->mark_inputs_ready(read<int64_t>(frame, 2));
}

// Input: all ranks' headers. Result: whether they disagree.
void compare(Frame& frame) {
  const auto headers = view<Header>(frame.input(2));
  find<Ledger>(start<int64_t>(frame))->keep_headers(headers);
  write(frame, 1, ranks_disagree(headers));
}

// The call's description for Python follows.
struct Agreement {
  Wait wait;
  int64_t group, is_logged, mismatch_code;
};

void review(Frame& frame, const Agreement& settings, bool disagree) {
  const auto call = after_settings<Agreement>(frame);
  std::string error(kLongestError, '\0');
  error.resize(python_review.load()(settings.wait.ledger, call.data(), call.size(), disagree,
                                    error.data(), error.size()));
  if (!error.empty()) throw Error(static_cast<Code>(settings.mismatch_code), error);
}

// `begin`, the exchange of headers and `compare`, on one host. Result: the ticket.
void agree(Frame& frame) {
  const auto settings = start<Agreement>(frame);
  const auto ledger = find<Ledger>(settings.wait.ledger);
  const auto group = find<Group>(settings.group);
  const int64_t ticket = ledger->begin_wait(settings.wait.name, true);
  try {
    const Header own = ledger->header(settings.wait.identity);
    std::vector<Header> headers(group->size());
    allgather(*group, std::as_bytes(std::span(&own, 1)), [&headers](size_t bytes) {
      if (bytes != headers.size() * sizeof(Header)) throw Error(Code::kAborted, kOutOfStep);
      return reinterpret_cast<std::byte*>(headers.data());
    });
    ledger->keep_headers(headers);
    const bool disagree = ranks_disagree(headers);
    if (disagree || settings.is_logged != 0) review(frame, settings, disagree);
    ledger->pause();
    frame.ticket_result(1, ledger, ticket);
  } catch (...) {
    ledger->end_wait(ticket);
    throw;
  }
}

// Runs a collective of a call that `agree` may have begun.
template <class Collective>
void as_part_of_wait(int64_t ledger_number, Collective collective) {
  const auto ledger = find<Ledger>(ledger_number);
  const bool was_paused = ledger->resume();
  const auto pause_again = [was_paused](Ledger* waiting) {
    if (was_paused) waiting->pause();
  };
  const std::unique_ptr<Ledger, decltype(pause_again)> also_after_errors(ledger.get(), pause_again);
  collective();
}

struct Ending {
  int64_t ledger, calls, reductions;
};

// Inputs: a ticket or zero, and the bytes that the call has sent.
void end(Frame& frame) {
  const auto ending = start<Ending>(frame);
  const auto ledger = find<Ledger>(ending.ledger);
  ledger->end_wait(read<int64_t>(frame, 2));
  if (ending.calls != 0) ledger->count(ending.calls, ending.reductions, read<int64_t>(frame, 3));
}

// Result: how many calls have ended.
void count_calls(Frame& frame) {
  write(frame, 1, find<Ledger>(start<int64_t>(frame))->totals().calls_ended);
}

// For `scatter` and `gather`, each shard's courier follows.
struct Reduction {
  // The salt tells apart ranks, and the messages of a call. A group of zero is none.
  int64_t ledger, group, format, operation, divisor, salt, rows_per_shard;

  [[nodiscard]] Arithmetic arithmetic(float factor) const {
    const auto calls = static_cast<std::uint32_t>(find<Ledger>(ledger)->totals().calls_ended);
    return {.format = static_cast<Format>(format),
            .operation = static_cast<Operation>(operation),
            .factor = factor,
            .divisor = divisor,
            .seed = scramble(calls) + static_cast<std::uint32_t>(salt)};
  }

  [[nodiscard]] size_t shard_bytes() const {
    return rows_per_shard * kernels_for(static_cast<Format>(format), Operation::kSum).row_bytes;
  }

  [[nodiscard]] Shards shards(Frame& frame) const {
    return {.blocks_each = static_cast<size_t>(rows_per_shard),
            .couriers = view<int64_t>(after_settings<Reduction>(frame))};
  }

  [[nodiscard]] std::shared_ptr<Group> optional_group() const {
    return group != 0 ? find<Group>(group) : nullptr;
  }

  [[nodiscard]] size_t cargo_bytes(Frame& frame, const Group* host) const {
    const auto own = static_cast<int64_t>(host != nullptr ? host->rank() : 0);
    return std::ranges::count(shards(frame).couriers, own) * shard_bytes();
  }
};

// Inputs: the factor, and the tensors. Results: the tensors.
void reduce_on_host(Frame& frame) {
  const auto reduction = start<Reduction>(frame);
  std::vector<Operand> operands;
  for (size_t index = 1; index < frame.result_count(); ++index) {
    operands.push_back(frame.in_place(index + 2, index));
  }
  auto factor = read<float>(frame, 2);
  if (reduction.divisor > 1) factor *= find<Ledger>(reduction.ledger)->join_factor;
  as_part_of_wait(reduction.ledger, [&] {
    allreduce(*find<Group>(reduction.group), reduction.arithmetic(factor), operands);
  });
}

// Inputs: the factor, and a tensor. Result: the cargo.
void make_cargo(Frame& frame) {
  const auto reduction = start<Reduction>(frame);
  const auto group = reduction.optional_group();
  const auto values = frame.input(3);
  scatter(group.get(), reduction.arithmetic(read<float>(frame, 2)), reduction.shards(frame),
          {.input = values.data(), .result = nullptr, .bytes = values.size()},
          frame.result(1, reduction.cargo_bytes(frame, group.get())).data());
}

// Inputs: a shard from each host, and how many copies of their sum the result is to hold.
void sum_shard(Frame& frame) {
  const auto reduction = start<Reduction>(frame);
  sum_parts(reduction.arithmetic(1), reduction.rows_per_shard, frame.input(2),
            frame.result(1, read<int64_t>(frame, 3) * reduction.shard_bytes()));
}

// Inputs: the cargo, and the tensor that it was made from. Result: the tensor.
void unload_cargo(Frame& frame) {
  const auto reduction = start<Reduction>(frame);
  const auto group = reduction.optional_group();
  const auto cargo = frame.input(2);
  if (cargo.size() != reduction.cargo_bytes(frame, group.get())) {
    throw Error(Code::kAborted, kOutOfStep);
  }
  gather(group.get(), static_cast<Format>(reduction.format), reduction.shards(frame), cargo.data(),
         frame.in_place(3, 1));
}

struct Exchange {
  int64_t ledger, group;
};

Allocate into_result(Frame& frame) {
  return [&frame](size_t bytes) { return frame.result(1, bytes).data(); };
}

// Input: a tensor. Result: all ranks' values, as a vector.
void gather_on_host(Frame& frame) {
  const auto exchange = start<Exchange>(frame);
  as_part_of_wait(exchange.ledger, [&] {
    allgather(*find<Group>(exchange.group), frame.input(2), into_result(frame));
  });
}

// Inputs: a tensor, and the bytes of it that go to each rank. Result: the values that come.
void swap_on_host(Frame& frame) {
  const auto exchange = start<Exchange>(frame);
  as_part_of_wait(exchange.ledger, [&] {
    alltoall(*find<Group>(exchange.group), frame.input(2), view<size_t>(frame.input(3)),
             into_result(frame));
  });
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

// The pieces follow the settings. Inputs: the factor, and the wholes. Results: this rank's parts.
void reduce_parts(Frame& frame) {
  const auto reduction = start<Reduction>(frame);
  const auto group = find<Group>(reduction.group);
  const auto pieces = view<Piece>(after_settings<Reduction>(frame));
  const auto parts = allocate_results(frame, pieces, &Piece::part, &Piece::offset);
  Ownership owned(group->size());
  for (const Piece& piece : pieces) {
    owned.at(piece.owner)
        .push_back({.input = within_input(frame, piece.whole + 3, piece.start, piece.bytes),
                    .result = piece.part < 0 ? nullptr : parts[piece.part].data() + piece.offset,
                    .bytes = static_cast<size_t>(piece.bytes)});
  }
  as_part_of_wait(reduction.ledger, [&] {
    reduce_to_owners(*group, reduction.arithmetic(read<float>(frame, 2)), owned);
  });
}

// The pieces follow the settings. Inputs: this rank's parts. Results: the wholes, as vectors.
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
  as_part_of_wait(exchange.ledger, [&] { share_from_owners(*group, owned); });
}

constexpr Op kOps[] = {
    {.name = "HvdtapeBegin", .run = begin, .is_stateful = false, .runs_in_xla = false},
    {.name = "HvdtapeMark", .run = mark, .is_stateful = false, .runs_in_xla = false},
    {.name = "HvdtapeCompare", .run = compare, .is_stateful = false, .runs_in_xla = false},
    {.name = "HvdtapeAgree", .run = agree, .is_stateful = true, .runs_in_xla = true},
    {.name = "HvdtapeEnd", .run = end, .is_stateful = true, .runs_in_xla = true},
    {.name = "HvdtapeCalls", .run = count_calls, .is_stateful = true, .runs_in_xla = false},
    {.name = "HvdtapeAllreduce", .run = reduce_on_host, .is_stateful = true, .runs_in_xla = true},
    {.name = "HvdtapeReduce", .run = reduce_parts, .is_stateful = true, .runs_in_xla = true},
    {.name = "HvdtapeShare", .run = share_parts, .is_stateful = true, .runs_in_xla = true},
    {.name = "HvdtapeAllgather", .run = gather_on_host, .is_stateful = true, .runs_in_xla = false},
    {.name = "HvdtapeAlltoall", .run = swap_on_host, .is_stateful = true, .runs_in_xla = false},
    {.name = "HvdtapeScatter", .run = make_cargo, .is_stateful = true, .runs_in_xla = false},
    {.name = "HvdtapeGather", .run = unload_cargo, .is_stateful = true, .runs_in_xla = false},
    // A rank that is alone on its host waits for nobody in these, so they may run in any order.
    {.name = "HvdtapeEncode", .run = make_cargo, .is_stateful = false, .runs_in_xla = false},
    {.name = "HvdtapeDecode", .run = unload_cargo, .is_stateful = false, .runs_in_xla = false},
    {.name = "HvdtapeSum", .run = sum_shard, .is_stateful = false, .runs_in_xla = false},
    {.name = "HvdtapeSettle", .run = settle_transfers, .is_stateful = true, .runs_in_xla = false},
    {.name = "HvdtapeStart",
     .run = start_transfers,
     .is_stateful = true,
     .runs_in_xla = true,
     .is_on_device = true},
    {.name = "HvdtapeDone",
     .run = await_transfers,
     .is_stateful = true,
     .runs_in_xla = true,
     .is_on_device = true},
    {.name = "HvdtapeRecall",
     .run = recall_phase,
     .is_stateful = false,
     .runs_in_xla = false,
     .is_on_device = true},
    {.name = "HvdtapeNote",
     .run = note_phase,
     .is_stateful = true,
     .runs_in_xla = false,
     .is_on_device = true},
};

}  // namespace

std::span<const Op, kOpCount> all_ops() { return kOps; }

void set_review(Review review) { python_review = review; }

}  // namespace hvdtape
