// The few functions of MPI that are used, from whichever MPI the process has loaded.
//
// The library is built without `mpi.h`. A handle is an int in some MPIs and a pointer in others,
// and on the platforms that are supported, both can be passed as one word.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels.h"

namespace hvdtape {

// `_native/mpi.py` fills it, with the same words in the same order.
struct Mpi {
  using Handle = std::uintptr_t;

  int (*isend)(const void*, int, Handle, int, int, Handle, Handle*);
  int (*irecv)(void*, int, Handle, int, int, Handle, Handle*);
  int (*ibcast)(void*, int, Handle, int, Handle, Handle*);
  int (*iallreduce)(const void*, void*, int, Handle, Handle, Handle, Handle*);
  int (*test)(Handle*, int*, void*);
  int (*error_string)(int, char*, int*);
  Handle communicator, byte;
  // By `Format` and by `Operation`.
  std::array<Handle, 4> types, operations;
};

// Messages of one tag arrive in the order in which they were sent. Open MPI itself uses tag 0, when
// it makes a process set's communicator.
enum class Tag : std::uint8_t { kShort = 1, kExchange, kTerms, kSums };

// Messages that are under way. Their memory must stay until they have ended.
class Requests {
 public:
  explicit Requests(const Mpi& mpi) : mpi_(mpi) {}

  // These three take any length, and send nothing for a length of zero.
  void send(std::span<const std::byte> bytes, std::size_t peer, Tag tag);
  void receive(std::span<std::byte> bytes, std::size_t peer, Tag tag);
  void broadcast(std::span<std::byte> bytes, std::size_t root);
  void allreduce(std::span<const std::byte> own, std::byte* result, Format format,
                 Operation operation);

  // Lets MPI make progress, which it does only while it is being called.
  bool have_ended();

 private:
  void check(int status) const;

  const Mpi& mpi_;
  std::vector<Mpi::Handle> requests_;
};

}  // namespace hvdtape
