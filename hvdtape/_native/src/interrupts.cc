#include "interrupts.h"

#include <atomic>
#include <csignal>
#include <mutex>

namespace hvdtape {
namespace {

using Handler = void (*)(int);

std::mutex watches_mutex;
int watches = 0;
std::atomic<int> interrupts;
std::atomic<Handler> previous;

void count_and_pass_on(int number) {
  ++interrupts;
  previous.load()(number);
}

}  // namespace

InterruptWatch::InterruptWatch() : seen_before_(interrupts) {
  const std::scoped_lock lock(watches_mutex);
  struct sigaction action{};
  sigaction(SIGINT, nullptr, &action);
  const Handler found = action.sa_handler;
  const bool is_plain = (action.sa_flags & SA_SIGINFO) == 0 && found != SIG_DFL && found != SIG_IGN;
  if (watches++ == 0 && is_plain && found != count_and_pass_on) {
    previous = found;
    action.sa_handler = count_and_pass_on;
    sigaction(SIGINT, &action, nullptr);
  }
}

InterruptWatch::~InterruptWatch() {
  const std::scoped_lock lock(watches_mutex);
  struct sigaction action{};
  sigaction(SIGINT, nullptr, &action);
  if (--watches == 0 && action.sa_handler == count_and_pass_on) {
    action.sa_handler = previous;
    sigaction(SIGINT, &action, nullptr);
  }
}

bool InterruptWatch::has_seen_one() const { return interrupts != seen_before_; }

}  // namespace hvdtape
