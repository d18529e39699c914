// Stands in for NCCL between the processes of one machine, over Unix sockets.
//
// It keeps the habits that matter. Each addition rounds in the wire's type. A collective whose peer
// is gone waits until it is aborted, and then ends with garbage. A communicator that does not block
// launches a group only when it is polled. And where ranks that launch different things would give
// NCCL's users garbage, this ends the process.
#include <nccl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "streams.h"

using std::size_t;
using Bytes = std::span<char>;

struct ncclComm {
  int rank, size;
  bool blocks;
  std::vector<int> sockets;
  std::atomic<bool> is_aborted;
  std::atomic<ncclResult_t> error;
  std::function<void()> not_launched;
};

namespace {

// A test sets it through `stand_in_fail`, on some ranks, and it holds from the next group on.
std::atomic<const char*> fault = "";

bool has_fault(std::string_view name) { return name == fault.load(); }

[[noreturn]] void misuse(const char* how) {
  static_cast<void>(std::fprintf(stderr, "NCCL was misused: %s\n", how));
  std::abort();
}

enum class Kind : int { kAllReduce, kReduceScatter, kAllGather, kBroadcast, kSend, kRecv };
constexpr std::array kNames = {"allreduce", "reducescatter", "allgather",
                               "broadcast", "send",          "recv"};
constexpr std::array<size_t, 10> kTypeBytes = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};

struct Operation {
  // All ranks must pass the same.
  struct Signature {
    Kind kind;
    ncclDataType_t type;
    int argument;
    size_t count;
    bool operator==(const Signature&) const = default;
  } signature;
  const void* source;
  void* target;

  [[nodiscard]] size_t bytes() const { return signature.count * kTypeBytes.at(signature.type); }
  [[nodiscard]] Bytes from(size_t part = 0) const {
    return {static_cast<char*>(const_cast<void*>(source)) + (part * bytes()), bytes()};
  }
  [[nodiscard]] Bytes to(size_t part = 0) const {
    return {static_cast<char*>(target) + (part * bytes()), bytes()};
  }
};

thread_local struct {
  bool is_open = false;
  ncclComm* comm = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<Operation> operations;
} group;

// Returns whether the peer is still there.
bool move_some(int socket, Bytes& out, Bytes& in) {
  const auto sent = send(socket, out.data(), out.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  out = out.subspan(std::max<ssize_t>(sent, 0));
  const auto received = in.empty() ? -1 : recv(socket, in.data(), in.size(), MSG_DONTWAIT);
  in = in.subspan(std::max<ssize_t>(received, 0));
  return received != 0 && (sent >= 0 || errno != EPIPE || out.empty());
}

// Both have a span for each rank. Returns false after an abort.
bool exchange(ncclComm& comm, std::vector<Bytes> out, std::vector<Bytes> in) {
  if (out[comm.rank].size() != in[comm.rank].size()) misuse("a send to itself has no receive");
  std::ranges::copy(std::exchange(out[comm.rank], {}), std::exchange(in[comm.rank], {}).begin());
  while (!comm.is_aborted) {
    std::vector<pollfd> waiting;
    for (int peer = 0; peer < comm.size; ++peer) {
      if (out[peer].empty() && in[peer].empty()) continue;
      const bool is_there = move_some(comm.sockets[peer], out[peer], in[peer]);
      // Over NVLink, nothing tells that a peer is gone. Over a network, its connection does.
      if (!is_there && has_fault("reports a lost peer")) comm.error = ncclRemoteError;
      const auto events = (out[peer].empty() ? 0 : POLLOUT) | (in[peer].empty() ? 0 : POLLIN);
      if (events == 0) continue;
      waiting.push_back({is_there ? comm.sockets[peer] : -1, static_cast<short>(events), 0});
    }
    if (waiting.empty()) return true;
    poll(waiting.data(), waiting.size(), 20);
  }
  return false;
}

// `parts(peer)` goes to that peer. The result holds what came from each, in the order of ranks.
template <class Parts>
bool gather(ncclComm& comm, Parts parts, std::vector<char>& gathered) {
  const size_t bytes = parts(0).size();
  gathered.resize(bytes * comm.size);
  std::vector<Bytes> out, in;
  for (int peer = 0; peer < comm.size; ++peer) {
    out.push_back(parts(peer));
    in.push_back(Bytes(gathered).subspan(peer * bytes, bytes));
  }
  return exchange(comm, out, in);
}

template <class T>
void combine(const std::vector<char>& gathered, const Operation& operation) {
  const auto* terms = reinterpret_cast<const T*>(gathered.data());
  const size_t count = operation.signature.count;
  for (size_t place = 0; place < count; ++place) {
    T total = terms[place];
    for (size_t index = place + count; index * sizeof(T) < gathered.size(); index += count) {
      const T term = terms[index];
      const std::array<T, 4> results = {static_cast<T>(total + term), static_cast<T>(total * term),
                                        std::max(total, term), std::min(total, term)};
      total = results.at(operation.signature.argument);
    }
    static_cast<T*>(operation.target)[place] = has_fault("wrong sums") ? total + T{1} : total;
  }
}

bool reduce(ncclComm& comm, const Operation& operation) {
  const bool scatters = operation.signature.kind == Kind::kReduceScatter;
  std::vector<char> gathered;
  if (!gather(comm, [&](int peer) { return operation.from(scatters ? peer : 0); }, gathered)) {
    return false;
  }
  switch (operation.signature.type) {
    case ncclUint8: combine<uint8_t>(gathered, operation); break;
    case ncclInt64: combine<int64_t>(gathered, operation); break;
    case ncclFloat16: combine<_Float16>(gathered, operation); break;
    case ncclFloat32: combine<float>(gathered, operation); break;
    case ncclFloat64: combine<double>(gathered, operation); break;
    default: misuse("a type that hvdtape does not send");
  }
  return true;
}

bool run_collective(ncclComm& comm, Operation operation) {
  using Signature = Operation::Signature;
  const Bytes own(reinterpret_cast<char*>(&operation.signature), sizeof(Signature));
  std::vector<char> gathered;
  if (!gather(comm, [&](int /*peer*/) { return own; }, gathered)) return false;
  for (const Signature& other :
       std::span(reinterpret_cast<Signature*>(gathered.data()), comm.size)) {
    if (other != operation.signature) misuse("the ranks have launched different collectives");
  }
  const auto [kind, type, root, count] = operation.signature;
  if (kind == Kind::kAllReduce || kind == Kind::kReduceScatter) return reduce(comm, operation);
  std::vector<Bytes> out(comm.size), in(comm.size);
  for (int peer = 0; peer < comm.size; ++peer) {
    if (kind == Kind::kAllGather || comm.rank == root) out[peer] = operation.from();
    if (kind == Kind::kAllGather) in[peer] = operation.to(peer);
  }
  if (kind == Kind::kBroadcast) in[root] = operation.to();
  return exchange(comm, out, in);
}

// The sends and receives up to the next collective, or to the next for a peer that has one.
bool run_point_to_point(ncclComm& comm, std::span<const Operation>& operations) {
  std::vector<Bytes> out(comm.size), in(comm.size);
  for (int last_peer = 0; !operations.empty(); operations = operations.subspan(1)) {
    const Operation& next = operations.front();
    const auto [kind, type, peer, count] = next.signature;
    if (kind < Kind::kSend || peer < std::exchange(last_peer, peer)) break;
    Bytes& span = (kind == Kind::kSend ? out : in)[peer];
    if (!span.empty()) break;
    span = kind == Kind::kSend ? next.from() : next.to();
  }
  return exchange(comm, out, in);
}

void run(ncclComm& comm, std::span<const Operation> all) {
  if (has_fault("dies")) static_cast<void>(std::raise(SIGKILL));
  if (has_fault("freezes")) static_cast<void>(std::raise(SIGSTOP));
  if (has_fault("is slow")) usleep(200'000);
  bool is_whole = true;
  for (auto operations = all; is_whole && !operations.empty();) {
    if (operations.front().signature.kind >= Kind::kSend) {
      is_whole = run_point_to_point(comm, operations);
    } else {
      is_whole = run_collective(comm, operations.front());
      operations = operations.subspan(1);
    }
  }
  if (has_fault("fails and goes on")) comm.error = ncclSystemError;
  if (is_whole && !has_fault("fails and goes on")) return;
  for (const Operation& operation : all) {  // Finite in every type, so that no check skips it.
    if (operation.target != nullptr) std::ranges::fill(operation.to(), 0x44);
  }
}

ncclResult_t add(const Operation& operation, ncclComm* comm, cudaStream_t stream) {
  if (!group.is_open) misuse("a collective outside a group");
  if (comm->not_launched || comm->is_aborted) misuse("the communicator is not ready");
  group.comm = comm;
  group.stream = stream;
  group.operations.push_back(operation);
  return ncclSuccess;
}

sockaddr_un address_of(const ncclUniqueId& id, int rank) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};  // Abstract, so it leaves no file.
  static_cast<void>(std::snprintf(address.sun_path + 1, 100, "%.60s-%d", id.internal, rank));
  return address;
}

void connect_all(ncclComm& comm, const ncclUniqueId& id) {
  const int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  sockaddr_un address = address_of(id, comm.rank);
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  if (bind(listener, generic, sizeof address) != 0 || listen(listener, comm.size) != 0) {
    misuse("an id or a rank is used twice");
  }
  for (int peer = 0; peer < comm.rank; ++peer) {
    address = address_of(id, peer);
    const int link = comm.sockets[peer] = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    while (connect(link, generic, sizeof address) != 0) usleep(1000);
    send(link, &comm.rank, sizeof comm.rank, MSG_NOSIGNAL);
  }
  for (int left = comm.size - comm.rank - 1; left > 0; --left) {
    const int link = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    int peer = 0;
    recv(link, &peer, sizeof peer, MSG_WAITALL);
    comm.sockets[peer] = link;
  }
  close(listener);
}

ncclResult_t now_or_when_polled(ncclComm& comm, std::function<void()> work) {
  comm.blocks ? work() : static_cast<void>(comm.not_launched = std::move(work));
  return comm.blocks ? ncclSuccess : ncclInProgress;
}

}  // namespace

extern "C" void stand_in_fail(const char* how) { fault = strdup(how); }

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote process exited" : "unhandled system error";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  static_cast<void>(std::sprintf(id->internal, "hvdtape-%d-%u", getpid(), std::random_device()()));
  id->internal[NCCL_UNIQUE_ID_BYTES - 1] = 1;  // A real one is no C string either.
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  const ncclConfig_t defaults = NCCL_CONFIG_INITIALIZER;
  if (config->magic != defaults.magic || id.internal[NCCL_UNIQUE_ID_BYTES - 1] != 1) {
    return ncclInvalidArgument;
  }
  // It is never freed, because an aborted collective may still be ending.
  ncclComm* const comm = *made = new ncclComm{};
  comm->rank = rank;
  comm->size = size;
  comm->blocks = config->blocking != 0;
  comm->sockets.assign(size, -1);
  return now_or_when_polled(*comm, [comm, id] { connect_all(*comm, id); });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* result) {
  if (comm->is_aborted) misuse("the communicator is gone");
  *result = comm->not_launched ? ncclInProgress : comm->error.load();
  if (comm->not_launched) std::exchange(comm->not_launched, nullptr)();
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm->is_aborted.exchange(true)) misuse("the communicator is gone");
  for (const int link : comm->sockets) shutdown(link, SHUT_RDWR);
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (comm->is_aborted.exchange(true)) misuse("the communicator is gone");
  for (const int link : comm->sockets) close(link);
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  group = {};
  group.is_open = true;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  const auto ended = std::exchange(group, {});
  if (ended.operations.empty()) return ncclSuccess;
  std::string label = "nccl";
  for (const Operation& operation : ended.operations) {
    label += std::string(" ") + kNames.at(static_cast<size_t>(operation.signature.kind)) + ":" +
             std::to_string(operation.signature.type) + ":" + std::to_string(operation.bytes());
  }
  return now_or_when_polled(*ended.comm, [ended, label] {
    enqueue(ended.stream, label, [ended] { run(*ended.comm, ended.operations); });
  });
}

ncclResult_t ncclAllReduce(const void* source, void* target, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return add({{Kind::kAllReduce, type, op, count}, source, target}, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* source, void* target, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return add({{Kind::kReduceScatter, type, op, count}, source, target}, comm, stream);
}

ncclResult_t ncclAllGather(const void* source, void* target, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return add({{Kind::kAllGather, type, 0, count}, source, target}, comm, stream);
}

ncclResult_t ncclBroadcast(const void* source, void* target, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  return add({{Kind::kBroadcast, type, root, count}, source, target}, comm, stream);
}

ncclResult_t ncclSend(const void* source, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return add({{Kind::kSend, type, peer, count}, source, nullptr}, comm, stream);
}

ncclResult_t ncclRecv(void* target, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add({{Kind::kRecv, type, peer, count}, nullptr, target}, comm, stream);
}
