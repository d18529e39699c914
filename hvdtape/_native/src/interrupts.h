#pragma once

namespace hvdtape {

// Holds back SIGINT for as long as it lives, and then passes it on to the handler that was there.
// Python acts on a signal only between two bytecodes, and so never during a step.
class InterruptWatch {
 public:
  InterruptWatch();
  ~InterruptWatch();
  InterruptWatch(const InterruptWatch&) = delete;
  InterruptWatch& operator=(const InterruptWatch&) = delete;

  [[nodiscard]] static bool holds_one();
  static void pass_on();
  // TensorFlow garbles an error that it raises while Python has a signal to act on.
  static void drop();
};

}  // namespace hvdtape
