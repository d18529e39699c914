#pragma once

namespace hvdtape {

// Notices SIGINT for as long as it lives, and passes it on to the handler that was there.
// Python acts on a signal only between two bytecodes, and so never during a step.
class InterruptWatch {
 public:
  InterruptWatch();
  ~InterruptWatch();
  InterruptWatch(const InterruptWatch&) = delete;
  InterruptWatch& operator=(const InterruptWatch&) = delete;

  [[nodiscard]] bool has_seen_one() const;

 private:
  int seen_before_;
};

}  // namespace hvdtape
