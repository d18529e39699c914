#include "nccl_ops.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "nccl_group.h"
#include "registry.h"

namespace hvdtape {
namespace {

using std::int64_t;
using std::size_t;
using Kind = Transfer::Kind;

constexpr size_t kFirstTensor = 2;

// For a start, each transfer's words follow: its kind, type and argument, then the outgoing
// lengths of an alltoall, and then the incoming ones of an alltoall or an allgather.
struct Settings {
  int64_t group, slot;
};

struct Settling {
  int64_t group, waits;
};

struct Cycle {
  int64_t key, period;
};

// TensorFlow never changes a tensor that has a second owner. So for as long as a variable holds the
// memory that is kept here, nothing has assigned to it.
class KnownPhases {
 public:
  struct Entry {
    const void* address;
    int64_t phase;
    std::shared_ptr<void> owner;
  };

  // Never destroyed, because the GPU's allocator may be gone by then.
  static KnownPhases& instance() {
    static auto* const phases = new KnownPhases;
    return *phases;
  }

  void keep(int64_t key, Entry entry) {
    const std::scoped_lock lock(mutex_);
    entries_[key] = std::move(entry);
  }

  std::optional<int64_t> find(int64_t key, const void* address) {
    const std::scoped_lock lock(mutex_);
    const auto found = entries_.find(key);
    if (found == entries_.end() || found->second.address != address) return std::nullopt;
    return found->second.phase;
  }

 private:
  std::mutex mutex_;
  std::map<int64_t, Entry> entries_;
};

class Words {
 public:
  explicit Words(std::span<const int64_t> words) : words_(words) {}

  std::span<const int64_t> take(size_t count) {
    if (count > words_.size()) throw Error(Code::kInternal, "A transfer's settings are too short.");
    return std::exchange(words_, words_.subspan(count)).first(count);
  }

  int next() { return static_cast<int>(take(1).front()); }

 private:
  std::span<const int64_t> words_;
};

size_t sum(std::span<const int64_t> lengths) {
  return std::reduce(lengths.begin(), lengths.end(), int64_t{0});
}

bool is_in_place(Kind kind) {
  return kind == Kind::kAllreduce || kind == Kind::kBroadcast || kind == Kind::kCheck;
}

Transfer read_transfer(Frame& frame, size_t number, Words& words, size_t ranks) {
  Transfer transfer{};
  transfer.kind = static_cast<Kind>(words.next());
  transfer.type = words.next();
  transfer.argument = words.next();
  if (is_in_place(transfer.kind)) {
    const Operand operand = frame.in_place(number + kFirstTensor, number + 1);
    transfer.source = {operand.input, operand.bytes};
    transfer.target = {operand.result, operand.bytes};
    return transfer;
  }
  transfer.source = frame.input(number + kFirstTensor);
  size_t bytes = transfer.source.size() / ranks;
  if (transfer.kind != Kind::kReduceScatter) {
    transfer.outgoing = words.take(transfer.kind == Kind::kAlltoall ? ranks : 0);
    transfer.incoming = words.take(ranks);
    bytes = sum(transfer.incoming);
  }
  transfer.target = frame.result(number + 1, bytes);
  if (transfer.target.size() != bytes || sum(transfer.outgoing) > transfer.source.size()) {
    throw Error(Code::kInternal, "A transfer's lengths do not fit its tensors.");
  }
  return transfer;
}

const void* address_of(std::span<const std::byte> bytes) {
  return bytes.empty() ? nullptr : bytes.data();
}

}  // namespace

void start_transfers(Frame& frame) {
  const auto settings = start<Settings>(frame);
  const auto group = find<NcclGroup>(settings.group);
  Words words(view<int64_t>(after_settings<Settings>(frame)));
  std::vector<Transfer> transfers;
  std::vector<const void*> addresses;
  for (size_t number = 0; number + 1 < frame.result_count(); ++number) {
    transfers.push_back(read_transfer(frame, number, words, group->size()));
    addresses.push_back(address_of(transfers.back().target));
  }
  for (const Transfer& transfer : transfers) {
    if (!is_in_place(transfer.kind)) addresses.push_back(address_of(transfer.source));
  }
  group->start(settings.slot, transfers, frame.stream(), std::move(addresses), frame.keep_memory());
}

void await_transfers(Frame& frame) {
  const auto settings = start<Settings>(frame);
  std::vector<const void*> addresses;
  for (size_t index = kFirstTensor; index < frame.input_count(); ++index) {
    addresses.push_back(address_of(frame.input(index)));
  }
  for (size_t index = 1; index < frame.result_count(); ++index) frame.pass_on(index + 1, index);
  if (!addresses.empty()) {
    find<NcclGroup>(settings.group)->done(settings.slot, frame.stream(), addresses);
  }
}

void recall_phase(Frame& frame) {
  const auto cycle = read<Cycle>(frame, 1);
  const auto counter = frame.input(kFirstTensor);
  auto phase = KnownPhases::instance().find(cycle.key, counter.data());
  if (!phase) {
    const Device& device = Device::get();
    const Device::Current current(device);
    int64_t count = 0;  // A narrower counter fills its low bytes.
    HVDTAPE_CUDA(device, cuMemcpyDtoHAsync_v2, &count,
                 reinterpret_cast<std::uintptr_t>(counter.data()),
                 std::min(counter.size(), sizeof count), frame.stream());
    HVDTAPE_CUDA(device, cuStreamSynchronize, frame.stream());
    phase = count % cycle.period;
  }
  write(frame, 0, static_cast<std::int32_t>(*phase));
}

void note_phase(Frame& frame) {
  const auto cycle = start<Cycle>(frame);
  KnownPhases::instance().keep(cycle.key,
                               {.address = frame.input(kFirstTensor).data(),
                                .phase = (read<std::int32_t>(frame, 0) + 1) % cycle.period,
                                .owner = frame.keep_memory()});
}

void settle_transfers(Frame& frame) {
  const auto settling = start<Settling>(frame);
  const auto group = find<NcclGroup>(settling.group);
  group->throw_if_failed();
  while (settling.waits != 0 && !group->settle(std::chrono::milliseconds(50))) {
  }
}

}  // namespace hvdtape
