// The ops of NCCL. Their tokens and settings are in host memory, and their tensors on the device.
#pragma once

#include "frame.h"

namespace hvdtape {

// Inputs: a tensor for each transfer. Results: those that they are going to fill.
void start_transfers(Frame& frame);
// Inputs: the results of the start, and then those of its inputs that were not changed in place.
// Results: the former, which later ops may read.
void await_transfers(Frame& frame);
// Input: a counter. The token that it gives is the counter's remainder. That makes the host wait,
// unless it is the very tensor that `note_phase` last got.
void recall_phase(Frame& frame);
// Remembers the counter's new remainder. Inputs: the token from `recall_phase`, and the counter.
void note_phase(Frame& frame);
// On the host. Fails if the group has. If asked to, it first waits until every transfer has ended.
void settle_transfers(Frame& frame);

}  // namespace hvdtape
