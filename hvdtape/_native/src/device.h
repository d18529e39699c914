// This process's GPU: the libraries that drive it, and the stream on which its collectives run.
#pragma once

#include <atomic>
#include <mutex>
#include <type_traits>

#include "nvidia.h"

namespace hvdtape {

class Device {
 public:
  // The first call that succeeds decides, because TensorFlow cannot change its devices either.
  static Device& open(const char* driver_path, const char* nccl_path, int ordinal);
  static Device& get();

  // Makes the device's context that of the calling thread, for as long as it lives.
  class Current {
   public:
    explicit Current(const Device& device);
    ~Current();
    Current(const Current&) = delete;
    Current& operator=(const Current&) = delete;

   private:
    const Device& device_;
  };

  // Throws unless `status`, which the driver's `function` has returned, is a success.
  void check(int status, const char* function) const;

  // TensorFlow tells a plain op no stream. But it computes on just one, which XLA does tell.
  void learn_compute_stream(cuda::Stream stream);
  [[nodiscard]] cuda::Stream compute_stream() const;

#define HVDTAPE_DECLARE(name, ...) std::add_pointer_t<__VA_ARGS__> name = nullptr;
  HVDTAPE_CUDA_FUNCTIONS(HVDTAPE_DECLARE)
  HVDTAPE_NCCL_FUNCTIONS(HVDTAPE_DECLARE)
#undef HVDTAPE_DECLARE

  // All communicators share the stream, so their kernels run in the order of their calls on every
  // rank. Otherwise two of them could wait for each other. The mutex guards the stream.
  std::mutex mutex;
  cuda::Stream side_stream = nullptr;
  cuda::Event inputs_ready = nullptr;
  // Pinned memory, to which the side stream copies a flag without making the host wait.
  float* flag = nullptr;

 private:
  Device(const char* driver_path, const char* nccl_path, int ordinal);

  cuda::Context context_ = nullptr;
  std::once_flag learning_;
  std::atomic<bool> knows_compute_stream_ = false;
  cuda::Stream compute_stream_ = nullptr;
};

#define HVDTAPE_CUDA(device, function, ...) \
  (device).check((device).function(__VA_ARGS__), #function)

}  // namespace hvdtape
