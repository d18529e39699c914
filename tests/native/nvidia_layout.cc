// Compiles only if the library's declarations match NVIDIA's headers, as TensorFlow ships them.
#include <cuda.h>
#include <nccl.h>

#include <type_traits>

#include "nvidia.h"

using namespace hvdtape;

// Handles are pointers and enums are ints, so types are compared by how they are passed.
template <class Ours, class Theirs>
constexpr bool kPassedAlike =
    sizeof(Ours) == sizeof(Theirs) && std::is_pointer_v<Ours> == std::is_pointer_v<Theirs> &&
    std::is_class_v<Ours> == std::is_class_v<Theirs>;

template <class Result, class... Ours, class TheirResult, class... Theirs>
constexpr bool alike(Result (*)(Ours...), TheirResult (*)(Theirs...)) {
  return kPassedAlike<Result, TheirResult> && (kPassedAlike<Ours, Theirs> && ...);
}

#define ALIKE(name, ...) static_assert(alike(std::add_pointer_t<__VA_ARGS__>(), name));
HVDTAPE_CUDA_FUNCTIONS(ALIKE)
HVDTAPE_NCCL_FUNCTIONS(ALIKE)

static_assert(cuda::kStreamNonBlocking == CU_STREAM_NON_BLOCKING);
static_assert(cuda::kEventWithoutTiming == CU_EVENT_DISABLE_TIMING);
static_assert(nccl::kSuccess == ncclSuccess && nccl::kInProgress == ncclInProgress);
static_assert(nccl::kUint8 == ncclUint8);
static_assert(nccl::kTypeBytes[ncclInt64] == 8 && nccl::kTypeBytes[ncclFloat16] == 2);
static_assert(nccl::kTypeBytes[ncclFloat32] == 4 && nccl::kTypeBytes[ncclFloat64] == 8);
// The stand-in takes the types by their names, but the operations in this order.
static_assert(ncclSum == 0 && ncclProd == 1 && ncclMax == 2 && ncclMin == 3);

constexpr nccl::Config kOurs;
constexpr ncclConfig_t kTheirs = NCCL_CONFIG_INITIALIZER;
static_assert(kOurs.magic == kTheirs.magic && kOurs.version == NCCL_VERSION(2, 17, 0));
static_assert(kOurs.cluster_size == kTheirs.cgaClusterSize && kOurs.most_blocks == kTheirs.maxCTAs);
static_assert(offsetof(nccl::Config, blocking) == offsetof(ncclConfig_t, blocking));
static_assert(offsetof(nccl::Config, network) == offsetof(ncclConfig_t, netName));
static_assert(sizeof(nccl::Config) == offsetof(ncclConfig_t, splitShare));
