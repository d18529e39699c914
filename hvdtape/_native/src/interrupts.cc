#include "interrupts.h"

#include <atomic>
#include <csignal>
#include <mutex>

namespace hvdtape {
namespace {

using Handler = void (*)(int);

// If the peer comes within this, the collective ends well, and a script that catches the
// KeyboardInterrupt can go on.
constexpr std::chrono::milliseconds kGrace(1500);

std::mutex watches_mutex;
int watches = 0;
std::atomic<bool> is_held;
std::atomic<Handler> previous;

void hold(int /*number*/) { is_held = true; }

void pass_on() {
  if (is_held.exchange(false)) previous.load()(SIGINT);
}

}  // namespace

InterruptWatch::InterruptWatch() {
  const std::scoped_lock lock(watches_mutex);
  struct sigaction action{};
  sigaction(SIGINT, nullptr, &action);
  const Handler found = action.sa_handler;
  const bool is_plain = (action.sa_flags & SA_SIGINFO) == 0 && found != SIG_DFL && found != SIG_IGN;
  if (watches++ == 0 && is_plain && found != hold) {
    previous = found;
    action.sa_handler = hold;
    sigaction(SIGINT, &action, nullptr);
  }
}

InterruptWatch::~InterruptWatch() {
  const std::scoped_lock lock(watches_mutex);
  if (--watches > 0) return;
  struct sigaction action{};
  sigaction(SIGINT, nullptr, &action);
  if (action.sa_handler == hold) {
    action.sa_handler = previous;
    sigaction(SIGINT, &action, nullptr);
  }
  pass_on();
}

void InterruptWatch::throw_if_due(bool may_end_wait) {
  if (!may_end_wait) pass_on();
  if (!is_held) return;
  const auto now = std::chrono::steady_clock::now();
  if (!since_) since_ = now;
  if (now - *since_ < kGrace) return;
  is_held =
      false;  // TensorFlow garbles an error that it raises while Python has a signal to act on.
  throw Error(Code::kCancelled, "Ctrl-C has ended a wait for other ranks.");
}

Error lasting(const Error& error) {
  if (error.code() != Code::kCancelled) return error;
  return {Code::kAborted, "A collective was interrupted, so this rank can join no other."};
}

}  // namespace hvdtape
