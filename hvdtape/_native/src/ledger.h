// A communicator's counts, waits and headers, whether its calls run eagerly, in a graph or in XLA.
// Any thread may use it.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

namespace hvdtape {

// `_comm/headers.py` explains the words.
struct Header {
  using Identity = std::array<std::int64_t, 5>;
  using Note = std::array<std::int64_t, 16>;

  Identity identity;
  std::int64_t microseconds_waited, collectives_launched, is_refused;
  Note note;
};

bool ranks_disagree(std::span<const Header> headers);

class Ledger {
 public:
  static constexpr std::int64_t kNoName = -1;

  struct Totals {
    std::int64_t reductions, bytes_sent, calls_ended, calls_begun, nanoseconds_waited;
    // The name of the latest wait, unless there is none or it is paused.
    std::int64_t waiting_in;
    // The name and the number of the oldest call with a transfer that the device has not ended.
    std::int64_t device_in, device_call;
    // The name of a check that has failed on the device.
    std::int64_t refusal;
    std::int64_t collectives_launched;
  };

  // In nanoseconds since the epoch. Until `waiting`, the step still computed its inputs.
  struct Span {
    std::int64_t name, began, waiting, ended;
  };

  // How many updates some variables have had, and after how many the ranks next compare them.
  struct Updates {
    std::atomic<std::int64_t> count, due_after;
  };

  // Whether one header has covered all calls of the XLA program that is running.
  std::atomic<bool> has_agreed_on_program = true;
  // Turns an average over all ranks into one over those that have not joined.
  std::atomic<float> join_factor = 1;

  // Returns a ticket, which is never zero.
  std::int64_t begin_wait(std::int64_t name, bool begins_call);
  void mark_inputs_ready(std::int64_t ticket);
  // The latest wait stays open, but its step computes, and so the time does not count.
  void pause();
  // Ignores a ticket that is not open.
  void end_wait(std::int64_t ticket);
  void count(std::int64_t calls, std::int64_t reductions, std::int64_t bytes_sent);
  Totals totals();
  // The reference stays valid.
  Updates& updates(std::int64_t key);
  // For a reduction that is started now, and awaited later.
  void count_launch();

  // Keeps the message of a check that has failed in a program on the host, until it is taken.
  void fail_check(std::string message);
  std::string take_failed_check();

  // Counts the time for which it lives as a part of the latest call's wait.
  class Waiting {
   public:
    explicit Waiting(std::shared_ptr<Ledger> ledger);
    ~Waiting();
    Waiting(const Waiting&) = delete;
    Waiting& operator=(const Waiting&) = delete;

   private:
    std::shared_ptr<Ledger> ledger_;
    std::int64_t own_ticket_ = 0;
    bool was_paused_ = false;
  };

  // Work that the latest call has put on the device's side stream. It ends in the same order.
  void begin_transfer(bool is_collective);
  void end_transfer(std::int64_t refusal);
  // Returns whether all have ended in that time.
  bool await_transfers(std::chrono::milliseconds patience);
  // Forgets failed checks, also those of pending transfers, which other ranks have reported.
  void dismiss_refusals();

  void set_recording(bool is_recording);
  // Moves as many of the recorded spans as fit, and returns their number.
  std::size_t take_spans(std::span<Span> taken);

  void attach(const Header::Note& note);
  Header header(const Header::Identity& identity);
  void keep_headers(std::span<const Header> headers);
  // Leaves `headers` as they are if none were kept.
  void last_headers(std::span<Header> headers);

 private:
  struct OnDevice {
    std::int64_t name, call;
    bool may_refuse;
  };

  std::mutex mutex_;
  Totals totals_{};
  std::int64_t tickets_ = 0;
  std::map<std::int64_t, Span> waits_;
  std::int64_t latest_name_ = kNoName, refusal_ = kNoName, collectives_launched_ = 0;
  std::deque<OnDevice> transfers_;
  std::condition_variable transfer_has_ended_;
  bool is_recording_ = false;
  std::vector<Span> spans_;
  Header::Note note_{};
  std::vector<Header> last_headers_;
  std::map<std::int64_t, Updates> updates_;
  std::string failed_check_;
};

}  // namespace hvdtape
