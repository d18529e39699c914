// The ranks of one host. They go through numbered rounds: each writes its own box, posts it,
// and reads its peers' boxes once those are posted.
#pragma once

#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "error.h"
#include "segment.h"

namespace hvdtape {

constexpr const char* kOutOfStep =
    "The ranks are in different parts of a collective. An error must have ended a step on some "
    "of them only, and the job cannot go on after that.";

class Group {
 public:
  using Seconds = std::chrono::duration<double>;

  // `members` are the ranks in the job, for messages. Unless `silence_limit` is zero, a peer that
  // has been stopped for so long counts as lost.
  Group(std::shared_ptr<Segment> segment, std::size_t rank, std::vector<std::int64_t> members,
        Seconds silence_limit);
  ~Group();
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;

  [[nodiscard]] std::size_t rank() const { return rank_; }
  [[nodiscard]] std::size_t size() const { return segment_->ranks(); }

  // Fails all waits of this rank and its peers with `error`, from now on. Any thread may call it.
  void leave(const Error& error);
  // Whether SIGINT ends a wait.
  void set_interruptible(bool interruptible) { interruptible_ = interruptible; }

 private:
  friend class Rounds;

  void wait_for(std::size_t peer, std::uint32_t rounds);
  void sleep_until_posted(std::size_t peer, std::uint32_t rounds);
  void fail_if_one_is_gone(std::uint32_t rounds);
  void throw_if_left();
  [[noreturn]] void fail(Code code, const std::string& message);
  [[nodiscard]] std::string name_of(std::size_t peer) const;
  void beat();

  std::shared_ptr<Segment> segment_;
  std::size_t rank_;
  std::vector<std::int64_t> members_;
  Seconds silence_limit_;
  std::atomic<bool> interruptible_ = false;

  std::mutex collective_mutex_;
  std::uint64_t rounds_posted_ = 0;

  std::mutex error_mutex_;
  std::condition_variable has_left_;
  std::optional<Error> error_;
  std::thread heart_;
};

// One collective's use of a group. Before a rank posts a round, it must be done with its peers'
// boxes of the round before; and it must await each round before it writes the next but one.
class Rounds {
 public:
  // Ranks whose signatures differ are in different collectives, and read nothing of each other's.
  Rounds(Group& group, std::uint64_t signature);
  ~Rounds();
  Rounds(const Rounds&) = delete;
  Rounds& operator=(const Rounds&) = delete;

  [[nodiscard]] std::size_t slot_bytes() const { return segment_.slot_bytes(); }
  // The box of the round to be posted next.
  [[nodiscard]] std::byte* outbox() const;
  void post();
  // Waits until every peer has posted the round that this rank posted last.
  void await();
  [[nodiscard]] const std::byte* inbox(std::size_t peer) const;

 private:
  Group& group_;
  const Segment& segment_;
  std::scoped_lock<std::mutex> lock_;
  std::uint64_t signature_;
  int exceptions_before_ = std::uncaught_exceptions();
};

}  // namespace hvdtape
