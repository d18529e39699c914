#include "mpi_group.h"

#include <sched.h>

#include <numeric>
#include <utility>

#include "interrupts.h"

namespace hvdtape {
namespace {

using Clock = std::chrono::steady_clock;
using std::int64_t;
using std::size_t;
using namespace std::chrono_literals;

// A piece has this many encoded bytes, or more if its shards would be too small for a fast link.
constexpr size_t kPieceBytes = 1 << 20;
constexpr size_t kLeastShardBytes = 128 << 10;
// More would not fill the link any better, and would hold back the first results.
constexpr size_t kMostPiecesOnTheWire = 4;
// Below this, the latency counts, and MPI's own allreduce needs the fewest messages.
constexpr size_t kSmallBytes = 32 << 10;
constexpr size_t kMostSpareBuffers = 128;

constexpr auto kCallMpiEvery = 200us;
// A wait sleeps once nothing has moved for `kSpinFor`, each time for a fraction of that pause.
constexpr auto kSpinFor = 2ms;
constexpr int kSleepsPerPause = 32;
constexpr auto kLongestSleep = 2ms;

template <class T>
std::span<std::byte> bytes_of(T& value) {
  return std::as_writable_bytes(std::span(&value, 1));
}

}  // namespace

MpiGroup::MpiGroup(const Mpi& mpi, size_t rank, size_t size, bool allows_threads)
    : mpi_(mpi), rank_(rank), size_(size) {
  couriers_.of_host.resize(size);
  couriers_.of_own_shard.resize(size);
  std::iota(couriers_.of_own_shard.begin(), couriers_.of_own_shard.end(), 0);
  if (allows_threads) thread_ = std::thread(&MpiGroup::keep_moving, this);
}

MpiGroup::~MpiGroup() {
  leave(Error(Code::kCancelled, ""));
  if (thread_.joinable()) thread_.join();
}

void MpiGroup::leave(const Error& error) {
  const Lock lock(mutex_);
  if (!error_) error_ = error;
  has_work_.notify_all();
}

void MpiGroup::throw_if_left() {
  if (error_) throw Error(*error_);
}

// MPI cannot take back a message. So only a wait for messages in the group's own memory
// `may_leave` before they have ended. The others follow a header, and their peers are on the way.
template <class Ended>
void MpiGroup::wait(bool may_leave, Ended has_ended) {
  std::optional<InterruptWatch> interrupts;
  Lock lock(mutex_);
  is_awaited_ = true;
  try {
    for (auto moved = Clock::now(); !has_ended(); lock.lock()) {
      if (may_leave) throw_if_left();
      if (advance()) moved = Clock::now();
      lock.unlock();
      const Clock::duration pause = Clock::now() - moved;
      if (pause < kSpinFor || !may_leave) {
        sched_yield();
        continue;
      }
      if (!interrupts) interrupts.emplace();
      interrupts->throw_if_due(interruptible_);
      std::this_thread::sleep_for(
          std::min<Clock::duration>(pause / kSleepsPerPause, kLongestSleep));
    }
  } catch (const Error& error) {
    if (!lock) lock.lock();
    if (!error_) error_ = lasting(error);
    throw;
  }
  is_awaited_ = false;
}

void MpiGroup::keep_moving() {
  for (Lock lock(mutex_); !error_;) {
    if (under_way_.empty()) {
      has_work_.wait(lock);
      continue;
    }
    guarded([this] { is_awaited_ || advance(); },
            [this](Code code, const char* message) { error_.emplace(code, message); });
    has_work_.wait_for(lock, kCallMpiEvery);
  }
}

// Pieces pass each stage in their order, since that is what pairs their messages. Returns whether
// any has moved on.
bool MpiGroup::advance() {
  bool has_moved = false;
  while (!under_way_.empty() && under_way_.front()->stage == Stage::kSendingSums &&
         under_way_.front()->requests.have_ended()) {
    under_way_.front()->stage = Stage::kEnded;
    under_way_.pop_front();
    has_moved = true;
  }
  bool is_in_turn = true;
  for (size_t index = 0; index < std::min(under_way_.size(), kMostPiecesOnTheWire); ++index) {
    Piece& piece = *under_way_[index];
    const Stage before = piece.stage;
    if (piece.stage == Stage::kEncoded) send_terms(piece);
    if (piece.stage == Stage::kSendingTerms && is_in_turn && piece.requests.have_ended()) {
      send_sums(piece);
    }
    is_in_turn = is_in_turn && piece.stage != Stage::kSendingTerms;
    has_moved = has_moved || piece.stage != before;
  }
  return has_moved;
}

void MpiGroup::send_terms(Piece& piece) {
  piece.stage = Stage::kSendingTerms;
  const Arithmetic& arithmetic = piece.arithmetic;
  if (piece.kind == Kind::kSmall) {
    piece.received = take_buffer(piece.cargo.size());
    piece.requests.allreduce(piece.cargo, piece.received.data(), arithmetic.format,
                             arithmetic.operation);
    return;
  }
  const size_t bytes = piece.places[rank_].size();
  piece.received = take_buffer(bytes * (couriers_.of_own_shard.size() - 1));
  std::byte* next = piece.received.data();
  for (const size_t courier : couriers_.of_own_shard) {
    if (courier == rank_) continue;
    piece.requests.receive({std::exchange(next, next + bytes), bytes}, courier, Tag::kTerms);
  }
  // Each rank begins with another peer, so that not all send to one at once.
  for (size_t step = 1; step < size_; ++step) {
    const size_t owner = (rank_ + step) % size_;
    piece.requests.send(piece.places[owner], owner, Tag::kTerms);
  }
}

// Afterwards the cargo holds, or is about to hold, what `done` decodes.
void MpiGroup::send_sums(Piece& piece) {
  piece.stage = Stage::kSendingSums;
  const Format format = piece.arithmetic.format;
  if (piece.kind == Kind::kSmall) {
    sum_parts(piece.arithmetic, piece.cargoes.front(), {{piece.received.data()}}, format,
              piece.cargo.data());
    give_back(piece.received);
    return;
  }
  const Rows& shard = piece.shards[rank_];
  const std::span<std::byte> own = piece.places[rank_];
  std::vector<const std::byte*> parts{own.data()};
  for (size_t at = 0; at < piece.received.size(); at += own.size()) {
    parts.push_back(&piece.received[at]);
  }
  if (piece.kind == Kind::kToOwners) {  // The sums go nowhere, so they are not rounded again.
    Buffer sums = take_buffer(encoded_bytes(shard, exact(format)));
    sum_parts(piece.arithmetic, shard, parts, exact(format), sums.data());
    std::swap(piece.cargo, sums);
    give_back(sums);
  } else {
    sum_parts(piece.arithmetic, shard, parts, format, own.data());
    for (size_t owner = 0; owner < size_; ++owner) {
      if (owner != rank_) piece.requests.receive(piece.places[owner], owner, Tag::kSums);
    }
    for (const size_t courier : couriers_.of_own_shard) {
      if (courier != rank_) piece.requests.send(own, courier, Tag::kSums);
    }
  }
  give_back(piece.received);
}

void MpiGroup::start(int64_t slot, const Arithmetic& arithmetic, std::vector<Operand> operands,
                     bool is_awaited_now) {
  Blocks blocks(std::move(operands), value_bytes(arithmetic.format));
  const Rows rows = rows_of(blocks, 0, blocks.count());
  const Format format = arithmetic.format;
  if (format == exact(format) && encoded_bytes(rows, format) < kSmallBytes) {
    add_pieces(slot, Kind::kSmall, arithmetic, blocks, {rows});
  } else {
    add_pieces(slot, Kind::kAllreduce, arithmetic, blocks, cut_evenly(rows, size_));
  }
  if (!is_awaited_now) has_work_.notify_all();
}

void MpiGroup::start(int64_t slot, const Arithmetic& arithmetic, const Ownership& pieces) {
  Blocks blocks(joined(pieces), value_bytes(arithmetic.format));
  std::vector<Rows> shards;
  size_t before = 0;
  for (const auto& owned : pieces) {
    shards.push_back(
        rows_of(blocks, blocks.first_of(before), blocks.first_of(before + owned.size())));
    before += owned.size();
  }
  add_pieces(slot, Kind::kToOwners, arithmetic, blocks, shards);
  has_work_.notify_all();
}

void MpiGroup::add_pieces(int64_t slot, Kind kind, const Arithmetic& arithmetic, Blocks& blocks,
                          const std::vector<Rows>& shards) {
  const Format format = arithmetic.format;
  Group* const host = kind == Kind::kSmall ? nullptr : couriers_.host.get();
  const size_t local_rank = host != nullptr ? host->rank() : 0;
  const std::vector<int64_t> couriers =
      host != nullptr ? couriers_.of_host : std::vector<int64_t>(size_);
  size_t bytes = 0;
  for (const Rows& shard : shards) bytes += encoded_bytes(shard, format);
  const size_t count = divided_up(bytes, std::max(kPieceBytes, kLeastShardBytes * size_));
  std::vector<std::vector<Rows>> runs;
  runs.reserve(shards.size());
  for (const Rows& shard : shards) runs.push_back(cut_evenly(shard, count));

  Lock lock(mutex_);
  throw_if_left();
  slots_[slot].clear();
  for (size_t number = 0; number < count; ++number) {
    const auto piece = std::make_shared<Piece>(kind, arithmetic, mpi_);
    for (auto& of_shard : runs) piece->shards.push_back(std::move(of_shard[number]));
    piece->cargoes = cargoes_of(piece->shards, couriers, host);
    piece->cargo = take_buffer(encoded_bytes(piece->cargoes[local_rank], format));
    lock.unlock();
    std::byte* next = piece->cargo.data();
    for (size_t owner = 0; owner < piece->shards.size(); ++owner) {
      const bool is_carried = std::cmp_equal(couriers[owner], local_rank);
      piece->places.emplace_back(next,
                                 is_carried ? encoded_bytes(piece->shards[owner], format) : 0);
      next += piece->places.back().size();
    }
    scatter(host, arithmetic, piece->cargoes, blocks, piece->cargo.data());
    lock.lock();
    slots_[slot].push_back(piece);
    under_way_.push_back(piece);
    advance();
  }
}

void MpiGroup::done(int64_t slot, std::vector<Operand> operands) {
  Lock lock(mutex_);
  const auto pieces = std::exchange(slots_[slot], {});
  lock.unlock();
  if (pieces.empty()) return;
  const Format format = pieces.front()->arithmetic.format;
  Blocks blocks(std::move(operands), value_bytes(format));
  for (const auto& piece : pieces) {
    wait(true, [&piece] { return piece->stage == Stage::kEnded; });
    if (piece->kind == Kind::kToOwners) {
      gather(nullptr, exact(format), {piece->shards[rank_]}, piece->cargo.data(), blocks);
    } else {
      Group* const host = piece->kind == Kind::kSmall ? nullptr : couriers_.host.get();
      gather(host, format, piece->cargoes, piece->cargo.data(), blocks);
    }
    const Lock again(mutex_);
    give_back(piece->cargo);
  }
}

// Bruck's algorithm: each round doubles what a rank has. MPI's own allgather either blocks, and so
// can neither sleep nor be interrupted, or sends a message to every rank.
void MpiGroup::allgather_short(std::span<const std::byte> own, std::byte* result) {
  Lock lock(mutex_);
  throw_if_left();
  lock.unlock();
  short_.resize(size_ * own.size());
  std::ranges::copy(own, short_.begin());
  for (size_t have = 1; have < size_; have *= 2) {
    const size_t bytes = std::min(have, size_ - have) * own.size();
    Requests requests(mpi_);
    requests.receive({&short_[have * own.size()], bytes}, (rank_ + have) % size_, Tag::kShort);
    requests.send({short_.data(), bytes}, (rank_ + size_ - have) % size_, Tag::kShort);
    wait(true, [&requests] { return requests.have_ended(); });
  }
  const auto first = static_cast<std::ptrdiff_t>((size_ - rank_) * own.size());
  std::ranges::rotate_copy(short_, short_.begin() + first, result);
}

void MpiGroup::allgather(std::span<const std::byte> own, const Allocate& allocate) {
  std::vector<size_t> lengths(size_);
  size_t length = own.size();
  allgather_short(bytes_of(length), reinterpret_cast<std::byte*>(lengths.data()));
  const size_t total = std::reduce(lengths.begin(), lengths.end());
  std::byte* const result = allocate(total);
  std::ranges::copy(own, result + std::reduce(lengths.data(), &lengths[rank_]));
  Requests requests(mpi_);
  if (const size_t root = std::ranges::find(lengths, total) - lengths.begin(); root < size_) {
    wait(true, [this] { return under_way_.empty(); });  // MPI pairs its collectives by their order.
    requests.broadcast({result, total}, root);
  } else {
    for (size_t peer = 0, start = 0; peer < size_; start += lengths[peer++]) {
      if (peer != rank_) requests.receive({result + start, lengths[peer]}, peer, Tag::kExchange);
    }
    for (size_t step = 1; step < size_; ++step) {
      requests.send(own, (rank_ + step) % size_, Tag::kExchange);
    }
  }
  wait(false, [&requests] { return requests.have_ended(); });
}

void MpiGroup::alltoall(std::span<const std::byte> own, std::span<const size_t> lengths,
                        const Allocate& allocate) {
  const auto parts = parts_of(own, lengths, size_);
  std::vector<size_t> incoming(size_);
  Requests requests(mpi_);
  for (size_t peer = 0; peer < size_; ++peer) {
    requests.receive(bytes_of(incoming[peer]), peer, Tag::kExchange);
    requests.send(std::as_bytes(lengths.subspan(peer, 1)), peer, Tag::kExchange);
  }
  wait(false, [&requests] { return requests.have_ended(); });
  std::byte* next = allocate(std::reduce(incoming.begin(), incoming.end()));
  for (size_t peer = 0; peer < size_; next += incoming[peer++]) {
    requests.receive({next, incoming[peer]}, peer, Tag::kExchange);
  }
  for (size_t step = 0; step < size_; ++step) {
    const size_t peer = (rank_ + step) % size_;
    requests.send(parts[peer], peer, Tag::kExchange);
  }
  wait(false, [&requests] { return requests.have_ended(); });
}

MpiGroup::Buffer MpiGroup::take_buffer(size_t bytes) {
  Buffer buffer;
  if (!spare_.empty()) {
    buffer = std::move(spare_.back());
    spare_.pop_back();
  }
  buffer.resize(bytes);
  return buffer;
}

void MpiGroup::give_back(Buffer& buffer) {
  if (spare_.size() < kMostSpareBuffers) spare_.push_back(std::move(buffer));
  buffer = Buffer();
}

}  // namespace hvdtape
