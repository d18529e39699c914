#pragma once

#include <chrono>
#include <optional>

#include "error.h"

namespace hvdtape {

// Holds back SIGINT for as long as it lives, and then passes it on to the handler that was there.
// Python acts on a signal only between two bytecodes, and so never during a step.
class InterruptWatch {
 public:
  InterruptWatch();
  ~InterruptWatch();
  InterruptWatch(const InterruptWatch&) = delete;
  InterruptWatch& operator=(const InterruptWatch&) = delete;

  // A wait calls this often. Unless SIGINT `may_end_wait`, the signal is passed on at once.
  void throw_if_due(bool may_end_wait);
  // Whether a signal has come, and its wait has a little time left to end well.
  [[nodiscard]] bool is_in_grace() const { return since_.has_value(); }

 private:
  std::optional<std::chrono::steady_clock::time_point> since_;
};

// The error of all later collectives, after a wait has failed with this one.
Error lasting(const Error& error);

}  // namespace hvdtape
