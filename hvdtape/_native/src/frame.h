// What an op sees of TensorFlow or XLA, whichever runs it.
//
// Every op's first input is a token that orders it, and its second holds its settings. Its first
// result is a token, an int32 zero. Python builds the settings' structs from int64 words.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>

#include "blocks.h"
#include "error.h"
#include "ledger.h"
#include "nvidia.h"

namespace hvdtape {

// The arguments and results of one run of an op.
class Frame {
 public:
  virtual ~Frame() = default;

  virtual std::size_t input_count() = 0;
  virtual std::size_t result_count() = 0;
  virtual std::span<const std::byte> input(std::size_t index) = 0;
  // A vector of so many bytes.
  virtual std::span<std::byte> result(std::size_t index, std::size_t bytes) = 0;
  virtual std::byte* scalar_result(std::size_t index) = 0;
  // Unlike the others, this writes to a GPU's memory too.
  virtual void float_result(std::size_t index, float value) = 0;
  // Takes the input's shape, and its memory too if nothing else reads that.
  virtual Operand in_place(std::size_t input, std::size_t result) = 0;
  // The result is the input itself.
  virtual void pass_on(std::size_t input, std::size_t result) = 0;
  // An int64. The wait ends at the latest when this result is dropped, as after an error.
  virtual void ticket_result(std::size_t index, const std::shared_ptr<Ledger>& ledger,
                             std::int64_t ticket) = 0;

  // For an op on the device: the stream that computes its inputs and reads its results.
  virtual cuda::Stream stream() = 0;
  // Keeps the memory of the inputs and of the results so far from being reused. XLA cannot, and
  // so needs a later op that reads them.
  virtual std::shared_ptr<void> keep_memory() = 0;
};

template <class T>
std::span<const T> view(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const T*>(bytes.data()), bytes.size() / sizeof(T)};
}

template <class T>
T read(Frame& frame, std::size_t index) {
  const auto found = view<T>(frame.input(index));
  if (found.empty()) throw Error(Code::kInternal, "An input of a native op is too short.");
  return found.front();
}

template <class T>
void write(Frame& frame, std::size_t index, T value) {
  std::memcpy(frame.scalar_result(index), &value, sizeof value);
}

// Also gives the op its token.
template <class Settings>
Settings start(Frame& frame) {
  write<std::int32_t>(frame, 0, 0);
  return read<Settings>(frame, 1);
}

template <class Settings>
std::span<const std::byte> after_settings(Frame& frame) {
  return frame.input(1).subspan(sizeof(Settings));
}

}  // namespace hvdtape
