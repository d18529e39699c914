// The ranks of a communicator, as NCCL joins them. No method but `settle` waits for the GPU.
#pragma once

#include <atomic>
#include <chrono>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "device.h"
#include "ledger.h"

namespace hvdtape {

struct Transfer {
  enum class Kind : std::uint8_t {
    kAllreduce,
    kReduceScatter,
    kAllgather,
    kAlltoall,
    kBroadcast,
    // No collective: a float that, unless it is zero, fails a later call on every rank.
    kCheck,
  };

  Kind kind;
  // NCCL's number for it. Only reductions have one, and the others move bytes.
  int type;
  // NCCL's number for the operation, the root's rank, or the ledger's name for a failed check.
  int argument;
  std::span<const std::byte> source;
  std::span<std::byte> target;
  // In bytes, for each rank.
  std::span<const std::int64_t> outgoing, incoming;
};

class NcclGroup {
 public:
  // Only a group that `may_abort` can be left while a thread is inside NCCL. It costs each launch
  // a thread.
  NcclGroup(std::shared_ptr<Ledger> ledger, int rank, int size, bool may_abort);

  [[nodiscard]] std::size_t size() const { return size_; }

  // One rank makes the ID, and all ranks connect with it.
  static nccl::UniqueId make_id();
  void connect(const nccl::UniqueId& id);

  // Launches the transfers together on the side stream, behind all that `stream` holds now.
  // `addresses` are those that they use, and `owner` keeps that memory until `done`.
  void start(std::int64_t slot, std::span<const Transfer> transfers, cuda::Stream stream,
             std::vector<const void*> addresses, std::shared_ptr<void> owner);
  // Has `stream` wait for what was last started in this slot.
  void done(std::int64_t slot, cuda::Stream stream, const std::vector<const void*>& addresses);

  // Returns whether all transfers have ended in that time. Throws if one may not have been whole.
  bool settle(std::chrono::milliseconds patience);

  // Any thread may call this. A group never recovers from a failure.
  std::optional<std::string> find_failure();
  void throw_if_failed();
  // Any thread may call this. The GPU then goes on with partial sums, which `settle` reports.
  void abort();
  void close();

 private:
  struct Slot {
    cuda::Event ended = nullptr;
    std::vector<const void*> addresses;
    std::shared_ptr<void> owner;
  };

  void launch(std::span<const Transfer> transfers);
  void enqueue(const Transfer& transfer);
  void allgather(const Transfer& transfer);
  void alltoall(const Transfer& transfer);
  void check(int result, const char* function);
  void await(int result, const char* function);
  void throw_if_known_to_fail();
  void record_failure(const std::string& failure);
  std::optional<std::string> known_failure();

  Device& device_ = Device::get();
  std::shared_ptr<Ledger> ledger_;
  int rank_, size_;
  bool may_abort_;

  // The device's mutex guards them.
  std::map<std::int64_t, Slot> slots_;

  // No call of CUDA's is made under this one. Those block once a stuck GPU's queue is full, and
  // would then keep `abort` from freeing it.
  std::mutex comm_mutex_;
  nccl::Comm comm_ = nullptr;

  std::mutex failure_mutex_;
  std::optional<std::string> failure_;
};

}  // namespace hvdtape
