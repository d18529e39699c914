#include "nccl_group.h"

#include <algorithm>
#include <functional>
#include <thread>
#include <utility>

#include "error.h"

#define HVDTAPE_NCCL(function, ...) check(device_.function(__VA_ARGS__), #function)

namespace hvdtape {
namespace {

using std::int64_t;
using Kind = Transfer::Kind;

// The driver runs this on a thread of its own, which must not call CUDA.
struct Ending {
  std::shared_ptr<Ledger> ledger;
  const float* flag;
  int refusal;

  static void report(void* data) {
    const std::unique_ptr<Ending> ending(static_cast<Ending*>(data));
    const bool has_failed = ending->flag != nullptr && *ending->flag != 0;
    ending->ledger->end_transfer(has_failed ? ending->refusal : Ledger::kNoName);
  }
};

std::string describe(int result, const char* function) {
  const Device& device = Device::get();
  const std::string text = std::string(function) + " failed: " + device.ncclGetErrorString(result);
  const std::string detail = device.ncclGetLastError(nullptr);
  return detail.empty() ? text : text + ". " + detail;
}

}  // namespace

nccl::UniqueId NcclGroup::make_id() {
  const Device& device = Device::get();
  const Device::Current current(device);
  nccl::UniqueId id{};
  if (const int result = device.ncclGetUniqueId(&id); result != nccl::kSuccess) {
    throw Error(Code::kUnknown, describe(result, "ncclGetUniqueId"));
  }
  return id;
}

NcclGroup::NcclGroup(std::shared_ptr<Ledger> ledger, int rank, int size, bool may_abort)
    : ledger_(std::move(ledger)), rank_(rank), size_(size), may_abort_(may_abort) {}

void NcclGroup::connect(const nccl::UniqueId& id) {
  const std::scoped_lock lock(comm_mutex_);
  const Device::Current current(device_);
  nccl::Config config{.blocking = may_abort_ ? 0 : 1};
  ledger_->begin_transfer(false);  // The watchdog then sees a rank that never connects.
  await(device_.ncclCommInitRankConfig(&comm_, size_, id, rank_, &config), "ncclCommInitRank");
  ledger_->end_transfer(Ledger::kNoName);
}

void NcclGroup::start(int64_t slot_number, std::span<const Transfer> transfers, cuda::Stream stream,
                      std::vector<const void*> addresses, std::shared_ptr<void> owner) {
  const std::scoped_lock lock(device_.mutex);
  const Device::Current current(device_);
  Slot& slot = slots_[slot_number];
  if (slot.ended == nullptr) {
    HVDTAPE_CUDA(device_, cuEventCreate, &slot.ended, cuda::kEventWithoutTiming);
  } else if (slot.owner) {  // An error has ended its step. Its memory is about to be reused.
    HVDTAPE_CUDA(device_, cuStreamWaitEvent, stream, slot.ended, 0);
  }
  slot.addresses = std::move(addresses);
  slot.owner = std::move(owner);
  const Transfer& first = transfers.front();
  const bool is_check = first.kind == Kind::kCheck;
  try {
    throw_if_known_to_fail();
    // Before NCCL is called, since its first use of a link blocks until the peer comes.
    ledger_->begin_transfer(!is_check);
    HVDTAPE_CUDA(device_, cuEventRecord, device_.inputs_ready, stream);
    HVDTAPE_CUDA(device_, cuStreamWaitEvent, device_.side_stream, device_.inputs_ready, 0);
    if (is_check) {
      HVDTAPE_CUDA(device_, cuMemcpyDtoHAsync_v2, device_.flag,
                   reinterpret_cast<std::uintptr_t>(first.source.data()), sizeof *device_.flag,
                   device_.side_stream);
    } else {
      launch(transfers);
    }
    HVDTAPE_CUDA(device_, cuEventRecord, slot.ended, device_.side_stream);
    HVDTAPE_CUDA(device_, cuLaunchHostFunc, device_.side_stream, Ending::report,
                 new Ending{.ledger = ledger_,
                            .flag = is_check ? device_.flag : nullptr,
                            .refusal = first.argument});
  } catch (const Error& error) {
    record_failure(error.what());
    // XLA frees the buffers of a program that fails, though earlier transfers may still use them.
    device_.cuEventRecord(slot.ended, device_.side_stream);
    device_.cuStreamWaitEvent(stream, slot.ended, 0);
    throw;
  }
}

void NcclGroup::done(int64_t slot_number, cuda::Stream stream,
                     const std::vector<const void*>& addresses) {
  const std::scoped_lock lock(device_.mutex);
  const Device::Current current(device_);
  Slot& slot = slots_.at(slot_number);
  HVDTAPE_CUDA(device_, cuStreamWaitEvent, stream, slot.ended, 0);
  slot.owner.reset();
  if (addresses != slot.addresses) {
    throw Error(Code::kInternal,
                "A tensor was copied while NCCL was still writing it. Set HVDTAPE_NCCL=0, and "
                "report this.");
  }
}

void NcclGroup::launch(std::span<const Transfer> transfers) {
  const std::scoped_lock lock(comm_mutex_);
  throw_if_known_to_fail();  // It may just have been aborted.
  HVDTAPE_NCCL(ncclGroupStart);
  try {
    for (const Transfer& transfer : transfers) enqueue(transfer);
  } catch (...) {
    device_.ncclGroupEnd();  // The open group belongs to the thread, and would outlast the error.
    throw;
  }
  // Until that is over the kernels are not on the stream, and no event may be put behind them.
  await(device_.ncclGroupEnd(), "ncclGroupEnd");
}

void NcclGroup::enqueue(const Transfer& transfer) {
  const std::byte* const source = transfer.source.data();
  std::byte* const target = transfer.target.data();
  const std::size_t count = transfer.target.size() / nccl::kTypeBytes.at(transfer.type);
  cuda::Stream stream = device_.side_stream;
  switch (transfer.kind) {
    case Kind::kAllreduce:
      HVDTAPE_NCCL(ncclAllReduce, source, target, count, transfer.type, transfer.argument, comm_,
                   stream);
      break;
    case Kind::kReduceScatter:
      HVDTAPE_NCCL(ncclReduceScatter, source, target, count, transfer.type, transfer.argument,
                   comm_, stream);
      break;
    case Kind::kBroadcast:
      HVDTAPE_NCCL(ncclBroadcast, source, target, transfer.target.size(), nccl::kUint8,
                   transfer.argument, comm_, stream);
      break;
    case Kind::kAllgather: allgather(transfer); break;
    case Kind::kAlltoall: alltoall(transfer); break;
    case Kind::kCheck: throw Error(Code::kInternal, "A check must be started alone.");
  }
}

void NcclGroup::allgather(const Transfer& transfer) {
  std::byte* target = transfer.target.data();
  const auto lengths = transfer.incoming;
  if (std::ranges::adjacent_find(lengths, std::not_equal_to()) == lengths.end()) {
    HVDTAPE_NCCL(ncclAllGather, transfer.source.data(), target, lengths.front(), nccl::kUint8,
                 comm_, device_.side_stream);
    return;
  }
  for (int root = 0; root < size_; target += lengths[root++]) {
    if (lengths[root] == 0) continue;
    HVDTAPE_NCCL(ncclBroadcast, root == rank_ ? transfer.source.data() : target, target,
                 lengths[root], nccl::kUint8, root, comm_, device_.side_stream);
  }
}

// An empty part is left out on both sides, since each pair that talks costs buffers on the GPU.
void NcclGroup::alltoall(const Transfer& transfer) {
  const std::byte* source = transfer.source.data();
  std::byte* target = transfer.target.data();
  for (int peer = 0; peer < size_; ++peer) {
    if (const int64_t bytes = transfer.outgoing[peer]; bytes != 0) {
      HVDTAPE_NCCL(ncclSend, source, bytes, nccl::kUint8, peer, comm_, device_.side_stream);
      source += bytes;
    }
    if (const int64_t bytes = transfer.incoming[peer]; bytes != 0) {
      HVDTAPE_NCCL(ncclRecv, target, bytes, nccl::kUint8, peer, comm_, device_.side_stream);
      target += bytes;
    }
  }
}

void NcclGroup::check(int result, const char* function) {
  if (result == nccl::kSuccess || result == nccl::kInProgress) return;
  record_failure(describe(result, function));
  throw Error(Code::kUnknown, describe(result, function));
}

void NcclGroup::await(int result, const char* function) {
  while (result == nccl::kInProgress) {
    throw_if_known_to_fail();
    std::this_thread::yield();
    HVDTAPE_NCCL(ncclCommGetAsyncError, comm_, &result);
  }
  check(result, function);
}

bool NcclGroup::settle(std::chrono::milliseconds patience) {
  const bool have_ended = ledger_->await_transfers(patience);
  throw_if_failed();  // After the wait: what had ended before a failure was whole.
  return have_ended;
}

std::optional<std::string> NcclGroup::find_failure() {
  // A thread that is inside NCCL finds the failure by itself.
  if (const std::unique_lock lock(comm_mutex_, std::try_to_lock); lock && comm_ != nullptr) {
    int result = nccl::kSuccess;
    device_.ncclCommGetAsyncError(comm_, &result);
    if (result != nccl::kSuccess && result != nccl::kInProgress) {
      record_failure(describe(result, "A collective of NCCL"));
    }
  }
  return known_failure();
}

void NcclGroup::throw_if_failed() {
  find_failure();
  throw_if_known_to_fail();
}

void NcclGroup::throw_if_known_to_fail() {
  if (const auto failure = known_failure()) throw Error(Code::kUnknown, *failure);
}

void NcclGroup::record_failure(const std::string& failure) {
  const std::scoped_lock lock(failure_mutex_);
  if (!failure_) failure_ = failure;
}

std::optional<std::string> NcclGroup::known_failure() {
  const std::scoped_lock lock(failure_mutex_);
  return failure_;
}

void NcclGroup::abort() {
  record_failure("A collective of NCCL failed: it was aborted, because a rank is lost");
  const std::scoped_lock lock(comm_mutex_);
  const Device::Current current(device_);
  if (comm_ != nullptr) device_.ncclCommAbort(std::exchange(comm_, nullptr));
}

void NcclGroup::close() {
  if (known_failure()) abort();  // Destroying it would wait for kernels that never end.
  record_failure("This communicator has been closed.");
  const std::scoped_lock lock(device_.mutex, comm_mutex_);
  const Device::Current current(device_);
  if (comm_ != nullptr) device_.ncclCommDestroy(std::exchange(comm_, nullptr));
  for (const auto& [number, slot] : slots_) device_.cuEventDestroy_v2(slot.ended);
  slots_.clear();
}

}  // namespace hvdtape
