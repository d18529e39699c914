// What Python calls through ctypes. `_native/exports.py` has the same signatures.
#include <cstdio>

#include "call_ops.h"
#include "groups.h"
#include "nccl_group.h"
#include "ops.h"
#include "registry.h"

using namespace hvdtape;  // NOLINT(google-build-using-namespace)
using std::int64_t;
using std::size_t;

namespace {

// A function that can fail takes a buffer as its last two arguments, and writes there why it has.
template <class Work>
Code reporting(char* error, size_t capacity, Work work) {
  Code found = Code::kOk;
  guarded(work, [&](Code code, const char* message) {
    static_cast<void>(std::snprintf(error, capacity, "%s", message));
    found = code;
  });
  return found;
}

template <class Work>
void unless_closed(int64_t group, Work work) {
  guarded([&] { with_group(group, work); }, [](Code /*code*/, const char* /*message*/) {});
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

bool hvdtape_start(Review review) {
  set_review(review);
  return register_custom_calls();
}

void* hvdtape_xla_handler(const char* name, bool for_gpu) {
  return custom_call_handler(name, for_gpu);
}

int64_t hvdtape_best_instructions() { return static_cast<int64_t>(best_instructions()); }

size_t hvdtape_row_bytes(int64_t format) {
  return kernels_for(static_cast<Format>(format), Operation::kSum).row_bytes;
}

// The bytes of each rank's shard, for tensors with so many values.
void hvdtape_shard_bytes(int64_t format, const size_t* sizes, size_t count, size_t* bytes,
                         size_t ranks) {
  std::vector<Operand> tensors;
  for (const size_t size : std::span(sizes, count)) {
    tensors.push_back({.input = nullptr, .result = nullptr, .bytes = size});
  }
  Blocks blocks(std::move(tensors), 1);
  for (const Rows& shard : cut_evenly(rows_of(blocks, 0, blocks.count()), ranks)) {
    *bytes++ = encoded_bytes(shard, static_cast<Format>(format));
  }
}

int64_t hvdtape_ledger_open() {
  return Registry<Ledger>::instance().add(std::make_shared<Ledger>());
}

int64_t hvdtape_begin_wait(int64_t ledger, int64_t name, bool begins_call) {
  return find<Ledger>(ledger)->begin_wait(name, begins_call);
}

// Returns the code of its error.
int hvdtape_agree(const int64_t* settings, int64_t* ticket, char* error, size_t capacity) {
  return static_cast<int>(reporting(error, capacity, [&] { *ticket = agree_now(settings); }));
}

void hvdtape_end_wait(int64_t ledger, int64_t ticket) { find<Ledger>(ledger)->end_wait(ticket); }

void hvdtape_count(int64_t ledger, int64_t calls, int64_t reductions, int64_t bytes_sent) {
  find<Ledger>(ledger)->count(calls, reductions, bytes_sent);
}

Ledger::Updates* hvdtape_updates(int64_t ledger, int64_t key) {
  return &find<Ledger>(ledger)->updates(key);
}

void hvdtape_dismiss_refusals(int64_t ledger) { find<Ledger>(ledger)->dismiss_refusals(); }

void hvdtape_set_join_factor(int64_t ledger, float factor) {
  find<Ledger>(ledger)->join_factor = factor;
}

void hvdtape_read_totals(int64_t ledger, Ledger::Totals* totals) {
  *totals = find<Ledger>(ledger)->totals();
}

void hvdtape_set_recording(int64_t ledger, bool is_recording) {
  find<Ledger>(ledger)->set_recording(is_recording);
}

size_t hvdtape_take_spans(int64_t ledger, Ledger::Span* spans, size_t capacity) {
  return find<Ledger>(ledger)->take_spans({spans, capacity});
}

void hvdtape_attach(int64_t ledger, const std::byte* bytes) {
  Header::Note note{};
  std::memcpy(note.data(), bytes, sizeof note);
  find<Ledger>(ledger)->attach(note);
}

void hvdtape_header(int64_t ledger, const Header::Identity* identity, Header* header) {
  *header = find<Ledger>(ledger)->header(*identity);
}

void hvdtape_keep_headers(int64_t ledger, const Header* headers, size_t ranks) {
  find<Ledger>(ledger)->keep_headers({headers, ranks});
}

void hvdtape_last_headers(int64_t ledger, Header* headers, size_t ranks) {
  find<Ledger>(ledger)->last_headers({headers, ranks});
}

bool hvdtape_ranks_disagree(const Header* headers, size_t ranks) {
  return ranks_disagree({headers, ranks});
}

int hvdtape_create_segment() { return Segment::create_file(); }

// Takes over the descriptor.
int64_t hvdtape_group_open(int descriptor, size_t rank, const int64_t* members, size_t size,
                           double silence_limit, char* error, size_t capacity) {
  int64_t number = 0;
  reporting(error, capacity, [&] {
    number = Registry<Group>::instance().add(std::make_shared<Group>(
        std::make_shared<Segment>(descriptor, size), rank,
        std::vector<int64_t>(members, members + size), Group::Seconds(silence_limit)));
  });
  return number;
}

int64_t hvdtape_mpi_open(const Mpi* mpi, size_t rank, size_t size, bool allows_threads) {
  return Registry<MpiGroup>::instance().add(
      std::make_shared<MpiGroup>(*mpi, rank, size, allows_threads));
}

// A `host` of zero is none.
void hvdtape_mpi_set_couriers(int64_t group, int64_t host, const int64_t* of_host,
                              const int64_t* of_own_shard, size_t hosts) {
  const auto found = find<MpiGroup>(group);
  found->set_couriers({.host = Registry<Group>::instance().look_up(host),
                       .of_host = {of_host, of_host + found->size()},
                       .of_own_shard = {of_own_shard, of_own_shard + hosts}});
}

// The next four take a group of either kind. The first returns the code of its error.
int hvdtape_group_allgather(int64_t group, const std::byte* own, size_t bytes, std::byte* result,
                            char* error, size_t capacity) {
  return static_cast<int>(reporting(error, capacity, [&] {
    with_group(group, [&](auto& found) { allgather_short(found, {own, bytes}, result); });
  }));
}

void hvdtape_group_set_interruptible(int64_t group, bool interruptible) {
  unless_closed(group, [&](auto& found) { found.set_interruptible(interruptible); });
}

void hvdtape_group_leave(int64_t group, const char* reason) {
  unless_closed(group, [&](auto& found) { found.leave(Error(Code::kUnknown, reason)); });
}

void hvdtape_group_close(int64_t group) {
  Registry<MpiGroup>::instance().remove(group);
  Registry<Group>::instance().remove(group);
}

// Returns NCCL's version.
int hvdtape_nccl_load(const char* driver_path, const char* nccl_path, int ordinal, char* error,
                      size_t capacity) {
  int version = 0;
  reporting(error, capacity,
            [&] { Device::open(driver_path, nccl_path, ordinal).ncclGetVersion(&version); });
  return version;
}

void hvdtape_nccl_make_id(nccl::UniqueId* id, char* error, size_t capacity) {
  reporting(error, capacity, [&] { *id = NcclGroup::make_id(); });
}

int64_t hvdtape_nccl_open(int64_t ledger, int rank, int size, bool may_abort) {
  return Registry<NcclGroup>::instance().add(
      std::make_shared<NcclGroup>(find<Ledger>(ledger), rank, size, may_abort));
}

void hvdtape_nccl_connect(int64_t group, const nccl::UniqueId* id, char* error, size_t capacity) {
  reporting(error, capacity, [&] { find<NcclGroup>(group)->connect(*id); });
}

bool hvdtape_nccl_settle(int64_t group, int64_t milliseconds, char* error, size_t capacity) {
  bool have_ended = false;
  reporting(error, capacity, [&] {
    have_ended = find<NcclGroup>(group)->settle(std::chrono::milliseconds(milliseconds));
  });
  return have_ended;
}

// These two do nothing to a group that is closed.
void hvdtape_nccl_abort(int64_t group, char* error, size_t capacity) {
  reporting(error, capacity, [&] {
    if (const auto found = Registry<NcclGroup>::instance().look_up(group)) found->abort();
  });
}

void hvdtape_nccl_close(int64_t group, char* error, size_t capacity) {
  reporting(error, capacity, [&] {
    if (const auto found = Registry<NcclGroup>::instance().look_up(group)) found->close();
  });
  Registry<NcclGroup>::instance().remove(group);
}

// For the tests: what `ranks` ranks make of one block each, with the given instructions. `rows`
// gets each rank's row and then that of the result.
void hvdtape_reduce_block(int64_t instructions, int64_t format, int64_t operation,
                          const std::byte* values, size_t ranks, float factor, int64_t divisor,
                          std::uint32_t seed, std::byte* rows, std::byte* result) {
  const Kernels kernels =
      kernels_for(static_cast<Format>(format), static_cast<Operation>(operation),
                  static_cast<Instructions>(instructions));
  Block weighted;
  Block total;
  for (size_t rank = 0; rank < ranks; ++rank, rows += kernels.row_bytes) {
    kernels.weigh(values + (rank * kBlock * kernels.value_bytes), factor, weighted.bytes);
    kernels.encode(weighted.bytes, noise_of_row(seed, rank), rows);
    (rank == 0 ? kernels.decode : kernels.combine)(rows, total.bytes);
  }
  kernels.divide(total.bytes, divisor);
  kernels.encode(total.bytes, noise_of_row(seed, ranks), rows);
  kernels.decode(rows, result);
}

}  // extern "C"
#pragma GCC visibility pop
