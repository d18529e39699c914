#include "group.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <ctime>
#include <utility>

#include "interrupts.h"

namespace hvdtape {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

// Within a collective a peer is microseconds behind, and waking from a sleep takes longer.
constexpr int kSpins = 200;
constexpr auto kYieldFor = 300us;
constexpr timespec kLookForFaultsEvery{.tv_sec = 0, .tv_nsec = 50'000'000};
constexpr auto kBeatEvery = 100ms;

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

bool has_posted(const Flags& flags, std::uint32_t rounds) {
  return static_cast<std::int32_t>(flags.rounds_posted - rounds) >= 0;  // The count wraps.
}

void wake_sleepers(Flags& flags) {
  if (flags.sleepers > 0) syscall(SYS_futex, &flags.rounds_posted, FUTEX_WAKE, INT_MAX);
}

// Two ranks that take turns on one core look to the scheduler like one busy thread, so it leaves
// them there while other cores are idle.
void move_to_another_processor(std::size_t ranks) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  if (std::cmp_less(CPU_COUNT(&allowed), ranks)) return;
  cpu_set_t others = allowed;
  CPU_CLR(sched_getcpu(), &others);
  sched_setaffinity(0, sizeof others, &others);
  sched_setaffinity(0, sizeof allowed, &allowed);
}

void sleep_briefly(Flags& flags, std::uint32_t rounds) {
  ++flags.sleepers;
  syscall(SYS_futex, &flags.rounds_posted, FUTEX_WAIT, rounds - 1, &kLookForFaultsEvery);
  --flags.sleepers;
}

}  // namespace

Group::Group(std::shared_ptr<Segment> segment, std::size_t rank, std::vector<std::int64_t> members,
             Seconds silence_limit)
    : segment_(std::move(segment)),
      rank_(rank),
      members_(std::move(members)),
      silence_limit_(silence_limit) {
  segment_->claim(rank_);
  if (silence_limit_ > 0s) heart_ = std::thread(&Group::beat, this);
}

Group::~Group() {
  leave(Error(Code::kCancelled, ""));
  if (heart_.joinable()) heart_.join();
}

void Group::leave(const Error& error) {
  const std::scoped_lock lock(error_mutex_);
  if (!error_) error_ = error;
  segment_->flags(rank_).has_left = 1;
  wake_sleepers(segment_->flags(rank_));
  has_left_.notify_all();
}

void Group::wait_for(std::size_t peer, std::uint32_t rounds) {
  const Flags& flags = segment_->flags(peer);
  if (has_posted(flags, rounds)) return;
  if (flags.last_processor == sched_getcpu() && peer < rank_) move_to_another_processor(size());
  for (int spin = 0; spin < kSpins; ++spin) {
    if (has_posted(flags, rounds)) return;
    relax();
  }
  for (const auto end = Clock::now() + kYieldFor; Clock::now() < end; sched_yield()) {
    if (has_posted(flags, rounds)) return;
  }
  sleep_until_posted(peer, rounds);
}

void Group::sleep_until_posted(std::size_t peer, std::uint32_t rounds) {
  Flags& flags = segment_->flags(peer);
  InterruptWatch interrupts;
  std::uint32_t heartbeats = flags.heartbeats;
  Seconds silence = 0s;
  for (auto before = Clock::now();;) {
    sleep_briefly(flags, rounds);
    if (has_posted(flags, rounds)) return;
    // A long gap means that this rank was stopped itself, and says nothing of the peer.
    const Seconds elapsed = std::min<Seconds>(Clock::now() - before, 1s);
    before = Clock::now();
    try {
      interrupts.throw_if_due(interruptible_);
    } catch (const Error& error) {
      leave(lasting(error));
      throw;
    }
    if (interrupts.is_in_grace()) continue;
    throw_if_left();
    fail_if_one_is_gone(rounds);
    silence = flags.heartbeats == heartbeats ? silence + elapsed : 0s;
    heartbeats = flags.heartbeats;
    if (silence_limit_ > 0s && silence > silence_limit_) {
      fail(Code::kUnknown, name_of(peer) + " is silent in the shared memory of its host.");
    }
  }
}

// Any peer that is gone without having posted dooms the round, not only the one awaited.
void Group::fail_if_one_is_gone(std::uint32_t rounds) {
  for (std::size_t peer = 0; peer < size(); ++peer) {
    const Flags& flags = segment_->flags(peer);
    if (has_posted(flags, rounds) || (flags.has_left == 0 && segment_->is_claimed(peer))) continue;
    if (!has_posted(flags, rounds)) {  // It may have posted and left since the first look.
      fail(Code::kUnknown, name_of(peer) + " has left the shared memory of its host.");
    }
  }
}

void Group::throw_if_left() {
  const std::scoped_lock lock(error_mutex_);
  if (error_) throw Error(*error_);
}

void Group::fail(Code code, const std::string& message) {
  leave(Error(code, message));
  throw Error(code, message);
}

std::string Group::name_of(std::size_t peer) const {
  return "Rank " + std::to_string(members_[peer]);
}

void Group::beat() {
  std::unique_lock lock(error_mutex_);
  while (!has_left_.wait_for(lock, kBeatEvery, [this] { return error_.has_value(); })) {
    ++segment_->flags(rank_).heartbeats;
  }
}

Rounds::Rounds(Group& group, std::uint64_t signature)
    : group_(group),
      segment_(*group.segment_),
      lock_(group.collective_mutex_),
      signature_(signature) {
  group_.throw_if_left();
}

Rounds::~Rounds() {
  if (std::uncaught_exceptions() > exceptions_before_) {  // The peers must not wait for the rest.
    group_.leave(Error(Code::kAborted, "An earlier collective failed halfway on this rank."));
  }
}

std::byte* Rounds::outbox() const { return segment_.box(group_.rank_, group_.rounds_posted_); }

void Rounds::post() {
  Flags& flags = segment_.flags(group_.rank_);
  flags.last_processor.store(sched_getcpu(), std::memory_order_relaxed);
  flags.signatures[group_.rounds_posted_ % kBoxesPerRank] = signature_;
  flags.rounds_posted = static_cast<std::uint32_t>(++group_.rounds_posted_);
  wake_sleepers(flags);
}

void Rounds::await() {
  const std::uint64_t posted = group_.rounds_posted_;
  for (std::size_t peer = 0; peer < group_.size(); ++peer) {
    group_.wait_for(peer, static_cast<std::uint32_t>(posted));
    if (segment_.flags(peer).signatures[(posted - 1) % kBoxesPerRank] != signature_) {
      group_.fail(Code::kAborted, kOutOfStep);
    }
  }
}

const std::byte* Rounds::inbox(std::size_t peer) const {
  return segment_.box(peer, group_.rounds_posted_ - 1);
}

}  // namespace hvdtape
