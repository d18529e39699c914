#include "call_ops.h"

#include <atomic>
#include <string>

#include "groups.h"

namespace hvdtape {
namespace {

using std::int64_t;

constexpr std::size_t kLongestError = 1 << 16;
std::atomic<Review> python_review;

struct Wait {
  int64_t ledger, name, begins_call;
  Header::Identity identity;
};

struct Agreement {
  Wait wait;
  // Python knows the call by its number.
  int64_t group, call, is_logged, mismatch_code;
};

struct Cost {
  int64_t ledger, calls, reductions, bytes_sent;
};

struct Counter {
  int64_t ledger, key;

  [[nodiscard]] Ledger::Updates& updates() const { return find<Ledger>(ledger)->updates(key); }
};

// Returns the ticket of the wait, which is still open.
int64_t exchange_headers(Ledger& ledger, const Agreement& settings) {
  const int64_t ticket = ledger.begin_wait(settings.wait.name, true);
  try {
    const Header own = ledger.header(settings.wait.identity);
    std::vector<Header> headers;
    with_group(settings.group, [&](auto& group) {
      headers.resize(group.size());
      allgather_short(group, std::as_bytes(std::span(&own, 1)),
                      reinterpret_cast<std::byte*>(headers.data()));
    });
    ledger.keep_headers(headers);
    if (const bool disagree = ranks_disagree(headers); disagree || settings.is_logged != 0) {
      std::string error(kLongestError, '\0');
      error.resize(python_review.load()(settings.wait.ledger, settings.call, disagree, error.data(),
                                        error.size()));
      if (!error.empty()) throw Error(static_cast<Code>(settings.mismatch_code), error);
    }
  } catch (...) {
    ledger.end_wait(ticket);
    throw;
  }
  return ticket;
}

}  // namespace

void set_review(Review review) { python_review = review; }

void begin_wait(Frame& frame) {
  const auto wait = start<Wait>(frame);
  const auto ledger = find<Ledger>(wait.ledger);
  frame.ticket_result(1, ledger, ledger->begin_wait(wait.name, wait.begins_call != 0));
  const Header header = ledger->header(wait.identity);
  std::memcpy(frame.result(2, sizeof header).data(), &header, sizeof header);
}

void mark_inputs_ready(Frame& frame) {
  find<Ledger>(start<int64_t>(frame))->mark_inputs_ready(read<int64_t>(frame, 2));
}

void compare_headers(Frame& frame) {
  const auto headers = view<Header>(frame.input(2));
  find<Ledger>(start<int64_t>(frame))->keep_headers(headers);
  write(frame, 1, ranks_disagree(headers));
}

int64_t agree_now(const int64_t* settings) {
  Agreement agreement{};
  std::memcpy(&agreement, settings, sizeof agreement);
  const auto ledger = find<Ledger>(agreement.wait.ledger);
  const int64_t ticket = exchange_headers(*ledger, agreement);
  ledger->pause();
  ledger->has_agreed_on_program = true;
  return ticket;
}

void agree(Frame& frame) {
  const auto ledger = find<Ledger>(start<Agreement>(frame).wait.ledger);
  frame.ticket_result(1, ledger, agree_now(view<int64_t>(frame.input(1)).data()));
}

void expect_headers(Frame& frame) {
  find<Ledger>(start<int64_t>(frame))->has_agreed_on_program = false;
}

void agree_in_program(Frame& frame) {
  const auto settings = start<Agreement>(frame);
  const auto ledger = find<Ledger>(settings.wait.ledger);
  if (!ledger->has_agreed_on_program) ledger->end_wait(exchange_headers(*ledger, settings));
}

void read_join_factor(Frame& frame) {
  frame.float_result(1, find<Ledger>(start<int64_t>(frame))->join_factor);
}

void end_call(Frame& frame) {
  const auto cost = start<Cost>(frame);
  const auto ledger = find<Ledger>(cost.ledger);
  ledger->end_wait(read<int64_t>(frame, 2));
  if (cost.calls != 0) ledger->count(cost.calls, cost.reductions, read<int64_t>(frame, 3));
}

void count_call(Frame& frame) {
  const auto cost = start<Cost>(frame);
  find<Ledger>(cost.ledger)->count(cost.calls, cost.reductions, cost.bytes_sent);
}

void read_calls(Frame& frame) {
  write(frame, 1, find<Ledger>(start<int64_t>(frame))->totals().calls_ended);
}

void count_update(Frame& frame) { ++start<Counter>(frame).updates().count; }

void is_check_due(Frame& frame) {
  const Ledger::Updates& updates = start<Counter>(frame).updates();
  write(frame, 1, updates.count >= updates.due_after);
}

void note_check(Frame& frame) {
  const auto ledger = find<Ledger>(start<int64_t>(frame));
  const auto message = view<char>(after_settings<int64_t>(frame));
  if (read<float>(frame, 2) != 0) ledger->fail_check({message.begin(), message.end()});
}

void raise_failed_check(Frame& frame) {
  const std::string message = find<Ledger>(start<int64_t>(frame))->take_failed_check();
  if (!message.empty()) throw Error(Code::kInvalidArgument, message);
}

}  // namespace hvdtape
