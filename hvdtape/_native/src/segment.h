// The memory that the ranks of one host share. It has no name, so it ends with its last user.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace hvdtape {

// A rank may write a round's box while its peers still read those of the two rounds before.
constexpr std::size_t kBoxesPerRank = 3;

// What a rank tells its peers. Only it writes here, except for `sleepers`.
struct alignas(128) Flags {
  std::atomic<std::uint32_t> rounds_posted;
  std::atomic<std::uint32_t> sleepers;
  std::atomic<std::uint32_t> has_left;
  std::atomic<std::uint32_t> heartbeats;
  std::atomic<int> last_processor;
  std::uint64_t signatures[kBoxesPerRank];
};

class Segment {
 public:
  // An empty file in memory that only this user can open, or -1 with errno set.
  static int create_file();

  // Takes over the descriptor. Any rank may be the first to give the file its size.
  Segment(int descriptor, std::size_t ranks);
  ~Segment();
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;

  // Holds a lock in the rank's name, which the kernel drops however the process ends.
  void claim(std::size_t rank);
  [[nodiscard]] bool is_claimed(std::size_t rank) const;

  [[nodiscard]] std::size_t ranks() const { return ranks_; }
  // A box has a slot for each rank.
  [[nodiscard]] std::size_t slot_bytes() const { return slot_bytes_; }
  [[nodiscard]] Flags& flags(std::size_t rank) const;
  [[nodiscard]] std::byte* box(std::size_t rank, std::uint64_t round) const;

 private:
  [[nodiscard]] std::size_t bytes_per_rank() const;

  int descriptor_;
  std::size_t ranks_;
  std::size_t slot_bytes_;
  std::byte* memory_ = nullptr;
  std::vector<bool> claimed_here_;
};

}  // namespace hvdtape
