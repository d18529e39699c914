#include "ledger.h"

#include <algorithm>
#include <chrono>
#include <utility>

namespace hvdtape {
namespace {

std::int64_t now() {
  const auto since_epoch = std::chrono::system_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::nanoseconds>(since_epoch).count();
}

// While a wait is open, `ended` says since when it is paused.
bool skip_pause(Ledger::Span& wait, std::int64_t until) {
  if (wait.ended == 0) return false;
  wait.waiting += until - std::exchange(wait.ended, 0);
  return true;
}

}  // namespace

// The digests differ, the orders contradict each other as `TensorOrder` defines it, or a device
// has something to report.
bool ranks_disagree(std::span<const Header> headers) {
  const Header& first = headers.front();
  return std::ranges::any_of(headers, [&first](const Header& header) {
    const auto same = [&](std::size_t word) {
      return header.identity[word] == first.identity[word];
    };
    return !same(0) || (same(1) && !same(2) && !same(3)) || header.is_refused != 0 ||
           header.collectives_launched != first.collectives_launched;
  });
}

std::int64_t Ledger::begin_wait(std::int64_t name, bool begins_call) {
  const std::scoped_lock lock(mutex_);
  const std::int64_t began = now();
  totals_.calls_begun += begins_call ? 1 : 0;
  latest_name_ = name;
  waits_[++tickets_] = {.name = name, .began = began, .waiting = began, .ended = 0};
  return tickets_;
}

void Ledger::mark_inputs_ready(std::int64_t ticket) {
  const std::scoped_lock lock(mutex_);
  if (const auto found = waits_.find(ticket); found != waits_.end()) found->second.waiting = now();
}

void Ledger::pause() {
  const std::scoped_lock lock(mutex_);
  if (!waits_.empty()) waits_.rbegin()->second.ended = now();
}

Ledger::Waiting::Waiting(std::shared_ptr<Ledger> ledger) : ledger_(std::move(ledger)) {
  std::unique_lock lock(ledger_->mutex_);
  if (!ledger_->waits_.empty()) {
    was_paused_ = skip_pause(ledger_->waits_.rbegin()->second, now());
  } else if (const std::int64_t name = ledger_->latest_name_; name != kNoName) {
    lock.unlock();
    own_ticket_ = ledger_->begin_wait(name, false);
  }
}

Ledger::Waiting::~Waiting() {
  if (was_paused_) ledger_->pause();
  ledger_->end_wait(own_ticket_);
}

void Ledger::end_wait(std::int64_t ticket) {
  const std::scoped_lock lock(mutex_);
  if (const auto found = waits_.extract(ticket)) {
    Span& span = found.mapped();
    const std::int64_t ended = now();
    skip_pause(span, ended);
    span.ended = ended;
    totals_.nanoseconds_waited += span.ended - span.waiting;
    if (is_recording_) spans_.push_back(span);
  }
}

void Ledger::count(std::int64_t calls, std::int64_t reductions, std::int64_t bytes_sent) {
  const std::scoped_lock lock(mutex_);
  totals_.calls_ended += calls;
  totals_.reductions += reductions;
  totals_.bytes_sent += bytes_sent;
}

Ledger::Totals Ledger::totals() {
  const std::scoped_lock lock(mutex_);
  const bool is_waiting = !waits_.empty() && waits_.rbegin()->second.ended == 0;
  totals_.waiting_in = is_waiting ? waits_.rbegin()->second.name : kNoName;
  totals_.device_in = transfers_.empty() ? kNoName : transfers_.front().name;
  totals_.device_call = transfers_.empty() ? 0 : transfers_.front().call;
  totals_.refusal = refusal_;
  totals_.collectives_launched = collectives_launched_;
  return totals_;
}

Ledger::Updates& Ledger::updates(std::int64_t key) {
  const std::scoped_lock lock(mutex_);
  return updates_[key];
}

void Ledger::count_launch() {
  const std::scoped_lock lock(mutex_);
  ++collectives_launched_;
}

void Ledger::fail_check(std::string message) {
  const std::scoped_lock lock(mutex_);
  failed_check_ = std::move(message);
}

std::string Ledger::take_failed_check() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(failed_check_, "");
}

void Ledger::begin_transfer(bool is_collective) {
  const std::scoped_lock lock(mutex_);
  collectives_launched_ += is_collective ? 1 : 0;
  transfers_.push_back({.name = latest_name_, .call = totals_.calls_begun, .may_refuse = true});
}

void Ledger::end_transfer(std::int64_t refusal) {
  const std::scoped_lock lock(mutex_);
  if (transfers_.front().may_refuse && refusal != kNoName) refusal_ = refusal;
  transfers_.pop_front();
  transfer_has_ended_.notify_all();
}

bool Ledger::await_transfers(std::chrono::milliseconds patience) {
  std::unique_lock lock(mutex_);
  return transfer_has_ended_.wait_for(lock, patience, [this] { return transfers_.empty(); });
}

void Ledger::dismiss_refusals() {
  const std::scoped_lock lock(mutex_);
  refusal_ = kNoName;
  for (OnDevice& transfer : transfers_) transfer.may_refuse = false;
}

void Ledger::set_recording(bool is_recording) {
  const std::scoped_lock lock(mutex_);
  is_recording_ = is_recording;
}

std::size_t Ledger::take_spans(std::span<Span> taken) {
  const std::scoped_lock lock(mutex_);
  const auto count = static_cast<std::ptrdiff_t>(std::min(taken.size(), spans_.size()));
  std::copy_n(spans_.begin(), count, taken.begin());
  spans_.erase(spans_.begin(), spans_.begin() + count);
  return count;
}

void Ledger::attach(const Header::Note& note) {
  const std::scoped_lock lock(mutex_);
  note_ = note;
}

Header Ledger::header(const Header::Identity& identity) {
  const std::scoped_lock lock(mutex_);
  return {.identity = identity,
          .microseconds_waited = totals_.nanoseconds_waited / 1000,
          .collectives_launched = collectives_launched_,
          .is_refused = refusal_ != kNoName ? 1 : 0,
          .note = note_};
}

void Ledger::keep_headers(std::span<const Header> headers) {
  const std::scoped_lock lock(mutex_);
  last_headers_.assign(headers.begin(), headers.end());
}

void Ledger::last_headers(std::span<Header> headers) {
  const std::scoped_lock lock(mutex_);
  std::copy_n(last_headers_.begin(), std::min(headers.size(), last_headers_.size()),
              headers.begin());
}

}  // namespace hvdtape
