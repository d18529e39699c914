#include "interrupts.h"

#include <atomic>
#include <csignal>
#include <mutex>

namespace hvdtape {
namespace {

using Handler = void (*)(int);

std::mutex watches_mutex;
int watches = 0;
std::atomic<bool> is_held;
std::atomic<Handler> previous;

void hold(int /*number*/) { is_held = true; }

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

bool InterruptWatch::holds_one() { return is_held; }

void InterruptWatch::pass_on() {
  if (is_held.exchange(false)) previous.load()(SIGINT);
}

void InterruptWatch::drop() { is_held = false; }

}  // namespace hvdtape
