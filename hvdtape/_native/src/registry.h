// A graph knows an object by its number, so one that outlives the object gets an error.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>

#include "error.h"

namespace hvdtape {

// Objects of all kinds share one count, so a number also tells the kind.
inline std::atomic<std::int64_t> last_number = 0;

template <class T>
class Registry {
 public:
  // Never destroyed, because TensorFlow's threads may still run while the process exits.
  static Registry& instance() {
    static auto* const registry = new Registry;
    return *registry;
  }

  // The number is never zero, and never used again.
  std::int64_t add(std::shared_ptr<T> object) {
    const std::scoped_lock lock(mutex_);
    const std::int64_t number = ++last_number;
    objects_[number] = std::move(object);
    return number;
  }

  void remove(std::int64_t number) {
    const std::scoped_lock lock(mutex_);
    objects_.erase(number);
  }

  std::shared_ptr<T> look_up(std::int64_t number) {
    const std::scoped_lock lock(mutex_);
    const auto found = objects_.find(number);
    return found != objects_.end() ? found->second : nullptr;
  }

 private:
  std::mutex mutex_;
  std::map<std::int64_t, std::shared_ptr<T>> objects_;
};

template <class T>
std::shared_ptr<T> find(std::int64_t number) {
  if (auto found = Registry<T>::instance().look_up(number)) return found;
  throw Error(Code::kInvalidArgument,
              "This was set up before hvd.shutdown(), or for a process set that was removed, and "
              "can no longer reach its ranks. Make the tf.function again.");
}

}  // namespace hvdtape
