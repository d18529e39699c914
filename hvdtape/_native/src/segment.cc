#include "segment.h"

#include <fcntl.h>
#include <linux/memfd.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "kernels.h"

namespace hvdtape {
namespace {

// The boxes in use, and the values that they came from, should stay in a core's cache.
constexpr std::size_t kBoxBytes = 128 << 10;
constexpr std::size_t kFlagsBytes = 4096;

flock lock_of(std::size_t rank) {
  flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_start = static_cast<off_t>(rank);
  lock.l_len = 1;
  return lock;
}

}  // namespace

int Segment::create_file() {
  const auto descriptor = static_cast<int>(syscall(SYS_memfd_create, "hvdtape", MFD_CLOEXEC));
  return descriptor < 0 || fchmod(descriptor, S_IRUSR | S_IWUSR) == 0 ? descriptor : -1;
}

Segment::Segment(int descriptor, std::size_t ranks)
    : descriptor_(descriptor),
      ranks_(ranks),
      slot_bytes_(std::max<std::size_t>(kBoxBytes / ranks / kLargestRow, 1) * kLargestRow),
      claimed_here_(ranks) {
  const std::size_t bytes = ranks * bytes_per_rank();
  void* memory = MAP_FAILED;
  // No page is touched here, so each lands on the NUMA node of the rank that writes it.
  if (ftruncate(descriptor, static_cast<off_t>(bytes)) == 0) {
    memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  }
  if (memory == MAP_FAILED) {
    const int cause = errno;
    close(descriptor);
    throw std::system_error(cause, std::generic_category(), "cannot map the segment");
  }
  memory_ = static_cast<std::byte*>(memory);
}

Segment::~Segment() {
  munmap(memory_, ranks_ * bytes_per_rank());
  close(descriptor_);
}

void Segment::claim(std::size_t rank) {
  flock lock = lock_of(rank);
  if (fcntl(descriptor_, F_SETLK, &lock) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot lock the segment");
  }
  claimed_here_[rank] = true;
}

bool Segment::is_claimed(std::size_t rank) const {
  flock lock = lock_of(rank);
  // The kernel reports only the locks of other processes.
  return claimed_here_[rank] || fcntl(descriptor_, F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

Flags& Segment::flags(std::size_t rank) const {
  return *reinterpret_cast<Flags*>(memory_ + (rank * bytes_per_rank()));
}

std::byte* Segment::box(std::size_t rank, std::uint64_t round) const {
  const std::size_t offset = kFlagsBytes + (round % kBoxesPerRank * ranks_ * slot_bytes_);
  return memory_ + (rank * bytes_per_rank()) + offset;
}

std::size_t Segment::bytes_per_rank() const {
  return kFlagsBytes + (kBoxesPerRank * ranks_ * slot_bytes_);
}

}  // namespace hvdtape
