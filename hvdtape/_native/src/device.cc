#include "device.h"

#include <dlfcn.h>

#include <string>

#include "error.h"

namespace hvdtape {
namespace {

// Never destroyed, because the driver may be gone before the process's destructors run.
std::atomic<Device*> opened;

// TensorFlow exports stubs with NCCL's names, so functions are looked up in the library itself.
void* load(const char* path) {
  if (void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL)) return library;
  throw Error(Code::kFailedPrecondition, dlerror());  // NOLINT(concurrency-mt-unsafe)
}

template <class Function>
void look_up(Function*& function, void* library, const char* path, const char* name) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  if (function == nullptr) {
    throw Error(Code::kFailedPrecondition, std::string(path) + " is too old to have " + name);
  }
}

}  // namespace

Device::Device(const char* driver_path, const char* nccl_path, int ordinal) {
  void* const driver = load(driver_path);
  void* const nccl = load(nccl_path);
#define FROM_DRIVER(name, ...) look_up(name, driver, driver_path, #name);
#define FROM_NCCL(name, ...) look_up(name, nccl, nccl_path, #name);
  HVDTAPE_CUDA_FUNCTIONS(FROM_DRIVER)
  HVDTAPE_NCCL_FUNCTIONS(FROM_NCCL)
#undef FROM_DRIVER
#undef FROM_NCCL
  int device = 0;
  HVDTAPE_CUDA(*this, cuInit, 0);
  HVDTAPE_CUDA(*this, cuDeviceGet, &device, ordinal);
  HVDTAPE_CUDA(*this, cuDevicePrimaryCtxRetain, &context_, device);  // Shared with TensorFlow.
  const Current current(*this);
  int lowest = 0;
  int highest = 0;
  HVDTAPE_CUDA(*this, cuCtxGetStreamPriorityRange, &lowest, &highest);
  // Other ranks wait for a collective, so it goes before the blocks that the backward pass queues.
  HVDTAPE_CUDA(*this, cuStreamCreateWithPriority, &side_stream, cuda::kStreamNonBlocking, highest);
  HVDTAPE_CUDA(*this, cuEventCreate, &inputs_ready, cuda::kEventWithoutTiming);
  HVDTAPE_CUDA(*this, cuMemHostAlloc, reinterpret_cast<void**>(&flag), sizeof *flag, 0);
}

Device& Device::open(const char* driver_path, const char* nccl_path, int ordinal) {
  static std::mutex opening;
  const std::scoped_lock lock(opening);
  if (opened == nullptr) opened = new Device(driver_path, nccl_path, ordinal);
  return *opened;
}

Device& Device::get() {
  if (opened == nullptr) throw Error(Code::kInternal, "NCCL has not been loaded.");
  return *opened;
}

Device::Current::Current(const Device& device) : device_(device) {
  HVDTAPE_CUDA(device, cuCtxPushCurrent_v2, device.context_);
}

Device::Current::~Current() {
  cuda::Context popped = nullptr;
  device_.cuCtxPopCurrent_v2(&popped);
}

void Device::check(int status, const char* function) const {
  if (status == 0) return;
  const char* text = nullptr;
  cuGetErrorString(status, &text);
  throw Error(Code::kInternal, std::string(function) +
                                   " failed: " + (text != nullptr ? text : std::to_string(status)));
}

void Device::learn_compute_stream(cuda::Stream stream) {
  std::call_once(learning_, [&] {
    compute_stream_ = stream;
    knows_compute_stream_ = true;
  });
}

cuda::Stream Device::compute_stream() const {
  if (!knows_compute_stream_) throw Error(Code::kInternal, "XLA has yet to name its stream.");
  return compute_stream_;
}

}  // namespace hvdtape
