#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace hvdtape {

// TensorFlow and XLA number their errors alike.
enum class Code : std::uint8_t {
  kOk = 0,
  kCancelled = 1,
  kUnknown = 2,
  kInvalidArgument = 3,
  kFailedPrecondition = 9,
  kAborted = 10,
  kInternal = 13,
};

class Error : public std::runtime_error {
 public:
  Error(Code code, const std::string& message) : std::runtime_error(message), code_(code) {}
  [[nodiscard]] Code code() const { return code_; }

 private:
  Code code_;
};

// No exception may leave the library, so each entry point runs its work through this.
template <class Work, class Report>
void guarded(Work work, Report report) {
  try {
    work();
  } catch (const Error& error) {
    report(error.code(), error.what());
  } catch (const std::exception& error) {
    report(Code::kInternal, error.what());
  }
}

}  // namespace hvdtape
