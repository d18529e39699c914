// The library's ops, apart from whether TensorFlow or XLA runs them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "frame.h"

namespace hvdtape {

struct Op {
  const char* name;
  void (*run)(Frame&);
  // TensorFlow runs such ops in the order in which they were written, and never drops one.
  bool is_stateful;
  bool runs_in_xla;
  // Whether its tensors are where the step computes. Otherwise they are in host memory.
  bool is_on_device = false;
};

constexpr std::size_t kOpCount = 21;
std::span<const Op, kOpCount> all_ops();

// Python's part in a call that a graph makes: it logs the call, or finds out why the ranks
// disagree. Returns the length of the error that it has written, or zero if the call goes on.
using Review = std::size_t (*)(std::int64_t ledger, const std::byte* call, std::size_t call_bytes,
                               bool ranks_disagree, char* error, std::size_t capacity);
void set_review(Review review);

// Returns whether this TensorFlow has the interface for custom calls that `xla.cc` knows.
bool register_custom_calls();
// For registering an op with another build of XLA. Null if it is none that XLA runs.
void* custom_call_handler(const char* name, bool for_gpu);

}  // namespace hvdtape
