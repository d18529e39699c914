#include "mpi.h"

#include <algorithm>

#include "error.h"

namespace hvdtape {
namespace {

using std::size_t;

constexpr size_t kLongestMessage = 1 << 30;  // MPI counts in 32 bits.

template <class Byte, class Start>
void in_messages(std::span<Byte> bytes, Start start) {
  for (size_t done = 0; done < bytes.size(); done += kLongestMessage) {
    start(&bytes[done], static_cast<int>(std::min(kLongestMessage, bytes.size() - done)));
  }
}

}  // namespace

void Requests::send(std::span<const std::byte> bytes, size_t peer, Tag tag) {
  in_messages(bytes, [&](const std::byte* data, int count) {
    check(mpi_.isend(data, count, mpi_.byte, static_cast<int>(peer), static_cast<int>(tag),
                     mpi_.communicator, &requests_.emplace_back()));
  });
}

void Requests::receive(std::span<std::byte> bytes, size_t peer, Tag tag) {
  in_messages(bytes, [&](std::byte* data, int count) {
    check(mpi_.irecv(data, count, mpi_.byte, static_cast<int>(peer), static_cast<int>(tag),
                     mpi_.communicator, &requests_.emplace_back()));
  });
}

void Requests::broadcast(std::span<std::byte> bytes, size_t root) {
  in_messages(bytes, [&](std::byte* data, int count) {
    check(mpi_.ibcast(data, count, mpi_.byte, static_cast<int>(root), mpi_.communicator,
                      &requests_.emplace_back()));
  });
}

void Requests::allreduce(std::span<const std::byte> own, std::byte* result, Format format,
                         Operation operation) {
  const auto count = static_cast<int>(own.size() / kernels_for(format, operation).value_bytes);
  check(mpi_.iallreduce(own.data(), result, count, mpi_.types.at(static_cast<size_t>(format)),
                        mpi_.operations.at(static_cast<size_t>(operation)), mpi_.communicator,
                        &requests_.emplace_back()));
}

bool Requests::have_ended() {
  std::array<std::int64_t, 16> status{};  // Larger than any MPI's.
  for (int has_ended = 0; !requests_.empty(); requests_.pop_back()) {
    check(mpi_.test(&requests_.back(), &has_ended, status.data()));
    if (has_ended == 0) return false;
  }
  return true;
}

void Requests::check(int status) const {
  if (status == 0) return;
  std::array<char, 4096> text{};
  int length = 0;
  mpi_.error_string(status, text.data(), &length);
  throw Error(Code::kUnknown, "A message of MPI failed: " + std::string(text.data(), length));
}

}  // namespace hvdtape
