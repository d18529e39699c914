// What a communicator's calls leave behind, whether they run eagerly, in a graph or inside XLA.
// Any thread may use it.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <mutex>
#include <span>
#include <vector>

namespace hvdtape {

// `_communicator/headers.py` explains the words.
struct Header {
  using Identity = std::array<std::int64_t, 5>;
  using Note = std::array<std::int64_t, 16>;

  Identity identity;
  std::int64_t microseconds_waited;
  Note note;
};

bool ranks_disagree(std::span<const Header> headers);

class Ledger {
 public:
  struct Totals {
    std::int64_t reductions, bytes_sent, calls_ended, calls_begun, nanoseconds_waited;
    // The name of the latest wait, or -1 if there is none or it is paused.
    std::int64_t waiting_in;
  };

  // In nanoseconds since the epoch. Until `waiting`, the step still computed its inputs.
  struct Span {
    std::int64_t name, began, waiting, ended;
  };

  // Returns a ticket, which is never zero.
  std::int64_t begin_wait(std::int64_t name, bool begins_call);
  void mark_inputs_ready(std::int64_t ticket);
  // Between these, the latest wait is open but its step computes, and so the time does not count.
  // `resume` returns whether it was paused.
  void pause();
  bool resume();
  // Ignores a ticket that is not open.
  void end_wait(std::int64_t ticket);
  void count_call(bool is_reduction, std::int64_t bytes_sent);
  Totals totals();

  void set_recording(bool is_recording);
  // Moves as many of the recorded spans as fit, and returns their number.
  std::size_t take_spans(std::span<Span> taken);

  void attach(const Header::Note& note);
  Header header(const Header::Identity& identity);
  void keep_headers(std::span<const Header> headers);
  // Leaves `headers` as they are if none were kept.
  void last_headers(std::span<Header> headers);

 private:
  std::mutex mutex_;
  Totals totals_{};
  std::int64_t tickets_ = 0;
  std::map<std::int64_t, Span> waits_;
  bool is_recording_ = false;
  std::vector<Span> spans_;
  Header::Note note_{};
  std::vector<Header> last_headers_;
};

}  // namespace hvdtape
