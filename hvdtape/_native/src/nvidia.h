// The parts of CUDA's driver and of NCCL that are used, as `cuda.h` and `nccl.h` declare them.
// The library is built without either. A test holds these declarations to those headers.
#pragma once

#include <array>
#include <climits>
#include <cstddef>
#include <cstdint>

namespace hvdtape {

namespace cuda {

using Context = void*;
using Event = void*;
using Stream = void*;
using HostFunction = void(void*);

constexpr unsigned kStreamNonBlocking = 1;
constexpr unsigned kEventWithoutTiming = 2;

// Each function returns zero for success.
#define HVDTAPE_CUDA_FUNCTIONS(F)                                               \
  F(cuInit, int(unsigned))                                                      \
  F(cuGetErrorString, int(int, const char**))                                   \
  F(cuDeviceGet, int(int*, int))                                                \
  F(cuDevicePrimaryCtxRetain, int(cuda::Context*, int))                         \
  F(cuCtxPushCurrent_v2, int(cuda::Context))                                    \
  F(cuCtxPopCurrent_v2, int(cuda::Context*))                                    \
  F(cuCtxGetStreamPriorityRange, int(int*, int*))                               \
  F(cuStreamCreateWithPriority, int(cuda::Stream*, unsigned, int))              \
  F(cuStreamWaitEvent, int(cuda::Stream, cuda::Event, unsigned))                \
  F(cuStreamSynchronize, int(cuda::Stream))                                     \
  F(cuEventCreate, int(cuda::Event*, unsigned))                                 \
  F(cuEventRecord, int(cuda::Event, cuda::Stream))                              \
  F(cuEventDestroy_v2, int(cuda::Event))                                        \
  F(cuLaunchHostFunc, int(cuda::Stream, cuda::HostFunction*, void*))            \
  F(cuMemHostAlloc, int(void**, std::size_t, unsigned))                         \
  F(cuMemsetD32Async, int(std::uintptr_t, unsigned, std::size_t, cuda::Stream)) \
  F(cuMemcpyDtoHAsync_v2, int(void*, std::uintptr_t, std::size_t, cuda::Stream))

}  // namespace cuda

namespace nccl {

using Comm = void*;

constexpr int kSuccess = 0;
constexpr int kInProgress = 7;
constexpr int kUint8 = 1;
// The size in bytes of each ncclDataType_t.
constexpr std::array<std::size_t, 10> kTypeBytes = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};

struct UniqueId {
  std::array<char, 128> bytes;
};

// As version 2.17 has it. Later ones take the fields that they have added as not given.
struct Config {
  std::size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = 21700;
  int blocking = INT_MIN;
  int cluster_size = INT_MIN;
  int least_blocks = INT_MIN;
  int most_blocks = INT_MIN;
  const char* network = nullptr;
};

#define HVDTAPE_NCCL_FUNCTIONS(F)                                                                \
  F(ncclGetVersion, int(int*))                                                                   \
  F(ncclGetErrorString, const char*(int))                                                        \
  F(ncclGetLastError, const char*(nccl::Comm))                                                   \
  F(ncclGetUniqueId, int(nccl::UniqueId*))                                                       \
  F(ncclCommInitRankConfig, int(nccl::Comm*, int, nccl::UniqueId, int, nccl::Config*))           \
  F(ncclCommGetAsyncError, int(nccl::Comm, int*))                                                \
  F(ncclCommAbort, int(nccl::Comm))                                                              \
  F(ncclCommDestroy, int(nccl::Comm))                                                            \
  F(ncclGroupStart, int())                                                                       \
  F(ncclGroupEnd, int())                                                                         \
  F(ncclAllReduce, int(const void*, void*, std::size_t, int, int, nccl::Comm, cuda::Stream))     \
  F(ncclReduceScatter, int(const void*, void*, std::size_t, int, int, nccl::Comm, cuda::Stream)) \
  F(ncclAllGather, int(const void*, void*, std::size_t, int, nccl::Comm, cuda::Stream))          \
  F(ncclBroadcast, int(const void*, void*, std::size_t, int, int, nccl::Comm, cuda::Stream))     \
  F(ncclSend, int(const void*, std::size_t, int, int, nccl::Comm, cuda::Stream))                 \
  F(ncclRecv, int(void*, std::size_t, int, int, nccl::Comm, cuda::Stream))

}  // namespace nccl

}  // namespace hvdtape
