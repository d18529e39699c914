// The library's ops, apart from whether TensorFlow or XLA runs them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "blocks.h"
#include "error.h"
#include "ledger.h"

namespace hvdtape {

// The arguments and results of one run of an op. Under XLA there may be more inputs than it reads.
class Frame {
 public:
  virtual ~Frame() = default;

  virtual std::size_t result_count() = 0;
  virtual std::span<const std::byte> input(std::size_t index) = 0;
  // A vector of so many bytes.
  virtual std::span<std::byte> result(std::size_t index, std::size_t bytes) = 0;
  virtual std::byte* scalar_result(std::size_t index) = 0;
  // Takes the input's shape, and its memory too if nothing else reads that.
  virtual Operand in_place(std::size_t input, std::size_t result) = 0;
  // An int64. The wait ends at the latest when this result is dropped, as after an error.
  virtual void ticket_result(std::size_t index, const std::shared_ptr<Ledger>& ledger,
                             std::int64_t ticket) = 0;
};

struct Op {
  const char* name;
  void (*run)(Frame&);
  // TensorFlow runs such ops in the order in which they were written, and never drops one.
  bool is_stateful;
  bool runs_in_xla;
};

constexpr std::size_t kOpCount = 16;
std::span<const Op, kOpCount> all_ops();

// Python's part in a call that a graph makes: it logs the call, or finds out why the ranks
// disagree. Returns the length of the error that it has written, or zero if the call goes on.
using Review = std::size_t (*)(std::int64_t ledger, const std::byte* call, std::size_t call_bytes,
                               bool ranks_disagree, char* error, std::size_t capacity);
void set_review(Review review);

// Returns whether this TensorFlow has the interface for custom calls that `xla.cc` knows.
bool register_custom_calls();

}  // namespace hvdtape
