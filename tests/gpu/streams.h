// What the stand-in for NCCL needs of a driver. `host_driver.cc` and `simulator.cc` both have it.
#pragma once

#include <functional>
#include <string>

// Runs `work` in its turn on the stream, as a kernel would. The simulator logs the `label`.
void enqueue(void* stream, const std::string& label, std::function<void()> work);
