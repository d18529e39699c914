// The ops of NCCL. Their tokens and settings are in host memory, and their tensors on the device.
#pragma once

#include "frame.h"

namespace hvdtape {

// Inputs: a tensor for each transfer. Results: those that they are going to fill.
void start_transfers(Frame& frame);
// Inputs: the results of the start, and then those of its inputs that were not changed in place.
// Results: the former, which later ops may read.
void await_transfers(Frame& frame);
// Passes a token between the host and the device, which any other op would make wait for each
// other. Its inputs are only waited for. It fails if the group has.
void relay_token(Frame& frame);
// On the host. Waits until the device has ended every transfer, and fails if the group has.
void settle_transfers(Frame& frame);

}  // namespace hvdtape
