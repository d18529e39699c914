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
  // TensorFlow runs all other ops in the order in which they were written, and never drops one.
  bool is_pure = false;
  bool runs_in_xla = false;
  // Whether its tensors are where the step computes. Otherwise they are in host memory.
  bool is_on_device = false;
};

constexpr std::size_t kOpCount = 33;
std::span<const Op, kOpCount> all_ops();

// Returns whether this TensorFlow has the interface for custom calls that `xla.cc` knows.
bool register_custom_calls();
// For registering an op with another build of XLA. Null if it is none that XLA runs.
void* custom_call_handler(const char* name, bool for_gpu);

}  // namespace hvdtape
