// The ranks of a communicator, as MPI joins them.
//
// A reduction is started, and later awaited. It travels in pieces, so that one piece is encoded or
// summed while others are on the wire. Meanwhile a thread calls MPI often enough to keep them
// moving, and otherwise leaves the cores to the step.
#pragma once

#include <condition_variable>
#include <deque>
#include <map>

#include "exchanges.h"
#include "mpi.h"
#include "shards.h"

namespace hvdtape {

class MpiGroup {
 public:
  // Who sends a host's sum of each shard. `shards.h` explains the words.
  struct Couriers {
    // The ranks of this host, or null if this one reduces with none of them.
    std::shared_ptr<Group> host;
    // For each owner, its courier among this host's ranks.
    std::vector<std::int64_t> of_host;
    // For each host, the rank that carries this rank's shard. This rank is one of them.
    std::vector<std::int64_t> of_own_shard;
  };

  // Unless MPI `allows_threads`, messages move only while a collective waits.
  MpiGroup(const Mpi& mpi, std::size_t rank, std::size_t size, bool allows_threads);
  ~MpiGroup();
  MpiGroup(const MpiGroup&) = delete;
  MpiGroup& operator=(const MpiGroup&) = delete;

  [[nodiscard]] std::size_t rank() const { return rank_; }
  [[nodiscard]] std::size_t size() const { return size_; }

  // Call it before the first reduction.
  void set_couriers(Couriers couriers) { couriers_ = std::move(couriers); }
  // As in `Group`.
  void set_interruptible(bool interruptible) { interruptible_ = interruptible; }
  void leave(const Error& error);

  // Each reads its inputs before it returns. The first starts an allreduce, and the second its
  // first half. `is_awaited_now` says that nothing is computed before `done`.
  void start(std::int64_t slot, const Arithmetic& arithmetic, std::vector<Operand> operands,
             bool is_awaited_now);
  void start(std::int64_t slot, const Arithmetic& arithmetic, const Ownership& pieces);
  // Writes the results of what was last started in this slot. It takes operands of the same sizes,
  // with those of an `Ownership` joined in order.
  void done(std::int64_t slot, std::vector<Operand> operands);

  // As in `exchanges.h`.
  void allgather_short(std::span<const std::byte> own, std::byte* result);
  void allgather(std::span<const std::byte> own, const Allocate& allocate);
  void alltoall(std::span<const std::byte> own, std::span<const std::size_t> lengths,
                const Allocate& allocate);

 private:
  using Buffer = std::vector<std::byte>;
  using Lock = std::unique_lock<std::mutex>;
  enum class Kind : std::uint8_t { kAllreduce, kToOwners, kSmall };
  enum class Stage : std::uint8_t { kEncoded, kSendingTerms, kSendingSums, kEnded };

  struct Piece {
    Piece(Kind kind, const Arithmetic& arithmetic, const Mpi& mpi)
        : kind(kind), arithmetic(arithmetic), requests(mpi) {}

    Kind kind;
    Arithmetic arithmetic;
    Requests requests;
    std::vector<Rows> shards, cargoes;
    Stage stage = Stage::kEncoded;
    Buffer cargo, received;
    // Where each shard lies in the cargo. It is empty if another rank carries it.
    std::vector<std::span<std::byte>> places;
  };

  void add_pieces(std::int64_t slot, Kind kind, const Arithmetic& arithmetic, Blocks& blocks,
                  const std::vector<Rows>& shards);
  void send_terms(Piece& piece);
  void send_sums(Piece& piece);
  bool advance();
  void keep_moving();
  template <class Ended>
  void wait(bool may_leave, Ended has_ended);
  void throw_if_left();
  Buffer take_buffer(std::size_t bytes);
  void give_back(Buffer& buffer);

  Mpi mpi_;
  std::size_t rank_, size_;
  Couriers couriers_;
  std::atomic<bool> interruptible_ = false;

  std::mutex mutex_;
  std::condition_variable has_work_;
  std::optional<Error> error_;
  bool is_awaited_ = false;
  // All pieces that have not ended, in the order in which they were started.
  std::deque<std::shared_ptr<Piece>> under_way_;
  std::map<std::int64_t, std::vector<std::shared_ptr<Piece>>> slots_;
  // Touching fresh pages costs more than reducing them, so buffers are used again.
  std::vector<Buffer> spare_;
  Buffer short_;
  std::thread thread_;
};

}  // namespace hvdtape
