// The ops that move tensors in host memory.
#pragma once

#include "frame.h"

namespace hvdtape {

// Inputs: the factor, and the tensors. Results: the tensors.
void reduce_tensors(Frame& frame);
// Its two halves, over MPI. The first has no result, and the second takes no factor.
void start_reduction(Frame& frame);
void await_reduction(Frame& frame);

// The pieces follow the settings. Inputs: the factor, and the wholes. Results: this rank's parts.
void reduce_parts(Frame& frame);
// Its two halves, over MPI. The first has no result, and the second no input.
void start_parts(Frame& frame);
void await_parts(Frame& frame);
// The pieces follow the settings. Inputs: this rank's parts. Results: the wholes, as vectors.
void share_parts(Frame& frame);

// Input: a tensor. Result: all ranks' values, as a vector.
void gather_values(Frame& frame);
// Inputs: a tensor, and the bytes of it that go to each rank. Result: the values that come.
void swap_values(Frame& frame);

// The steps of `shards.h`, around Horovod's messages. The tensors lie in one bucket.
// Inputs: the factor, and the bucket. Result: the cargo.
void make_cargo(Frame& frame);
// Inputs: a shard from each host, and how many copies of their sum the result is to hold.
void sum_shard(Frame& frame);
// Inputs: the cargo, and the bucket that it was made from. Result: the bucket.
void unload_cargo(Frame& frame);

}  // namespace hvdtape
