// The few functions of CUDA's driver that hvdtape calls, for a "device" that is the host.
//
// A stream is a thread, and the null stream is the caller. So a collective really runs beside the
// step, and a result that is read too early is wrong.
#include <cuda.h>

#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <future>
#include <mutex>
#include <thread>

#include "streams.h"

namespace {

class Stream {
 public:
  Stream() {
    std::thread([this] {
      while (true) next()();
    }).detach();
  }

  void add(std::function<void()> work) {
    const std::scoped_lock lock(mutex_);
    queue_.push_back(std::move(work));
    has_work_.notify_one();
  }

 private:
  std::function<void()> next() {
    std::unique_lock lock(mutex_);
    has_work_.wait(lock, [this] { return !queue_.empty(); });
    auto work = std::move(queue_.front());
    queue_.pop_front();
    return work;
  }

  std::mutex mutex_;
  std::condition_variable has_work_;
  std::deque<std::function<void()>> queue_;
};

// As in CUDA, a wait is for the latest record at the time of the wait.
struct Event {
  std::shared_future<void> reached;
};

thread_local int contexts = 0;

CUresult in_context() { return contexts > 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT; }

CUresult run_on(CUstream stream, std::function<void()> work) {
  enqueue(stream, "", std::move(work));
  return in_context();
}

}  // namespace

void enqueue(void* stream, const std::string& /*label*/, std::function<void()> work) {
  stream != nullptr ? static_cast<Stream*>(stream)->add(std::move(work)) : work();
}

CUresult cuInit(unsigned /*flags*/) { return CUDA_SUCCESS; }

CUresult cuGetErrorString(CUresult /*error*/, const char** text) {
  *text = "no context is current";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice /*device*/) {
  *context = nullptr;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext /*context*/) {
  ++contexts;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* /*context*/) {
  --contexts;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = *highest = 0;
  return in_context();
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned /*flags*/, int /*priority*/) {
  *stream = reinterpret_cast<CUstream>(new Stream);
  return in_context();
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  *event = reinterpret_cast<CUevent>(new Event);
  return in_context();
}

CUresult cuEventDestroy(CUevent event) {
  delete reinterpret_cast<Event*>(event);
  return in_context();
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  const auto promise = std::make_shared<std::promise<void>>();
  reinterpret_cast<Event*>(event)->reached = promise->get_future();
  return run_on(stream, [promise] { promise->set_value(); });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned /*flags*/) {
  return run_on(stream, [reached = reinterpret_cast<Event*>(event)->reached] {
    if (reached.valid()) reached.wait();
  });
}

CUresult cuStreamSynchronize(CUstream stream) {
  std::promise<void> reached;
  const CUresult result = run_on(stream, [&reached] { reached.set_value(); });
  reached.get_future().wait();
  return result;
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* data) {
  return run_on(stream, [function, data] { function(data); });
}

CUresult cuMemHostAlloc(void** memory, size_t bytes, unsigned /*flags*/) {
  *memory = std::calloc(1, bytes);
  return in_context();
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
  return run_on(stream, [=] { std::fill_n(reinterpret_cast<unsigned*>(to), count, value); });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return run_on(stream, [=] { std::memcpy(to, reinterpret_cast<void*>(from), bytes); });
}
