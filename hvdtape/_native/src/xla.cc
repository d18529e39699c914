// Gives XLA some of the ops as custom calls, so that a step is one program.
#include <utility>

#include "framework.h"
#include "ops.h"
#include "xla_ffi.h"

namespace hvdtape {
namespace {

using std::size_t;

std::span<std::byte> bytes_of(const ffi::Buffer& buffer) {
  size_t bytes = buffer.type == ffi::kS64 || buffer.type == ffi::kF64 ? 8 : 4;
  if (bytes == 4 && buffer.type != ffi::kS32 && buffer.type != ffi::kF32) {
    throw Error(Code::kInternal, "A custom call got a type that it does not know.");
  }
  for (const std::int64_t length : std::span(buffer.shape, buffer.axes)) bytes *= length;
  return {static_cast<std::byte*>(buffer.data), bytes};
}

// XLA has made the results, and given some the memory of an input.
class CustomCallFrame final : public Frame {
 public:
  explicit CustomCallFrame(const ffi::CallFrame& frame) : frame_(frame) {}

  size_t result_count() override { return frame_.results.count; }

  std::span<const std::byte> input(size_t index) override {
    return bytes_of(*frame_.inputs.buffers[index]);
  }

  std::span<std::byte> result(size_t index, size_t /*bytes*/) override {
    return bytes_of(*frame_.results.buffers[index]);
  }

  std::byte* scalar_result(size_t index) override { return result(index, 0).data(); }

  Operand in_place(size_t from, size_t to) override {
    const auto values = input(from);
    return {.input = values.data(), .result = result(to, 0).data(), .bytes = values.size()};
  }

  // Nothing ends the wait after an error, but it is then paused.
  void ticket_result(size_t index, const std::shared_ptr<Ledger>& /*ledger*/,
                     std::int64_t ticket) override {
    std::memcpy(scalar_result(index), &ticket, sizeof ticket);
  }

 private:
  const ffi::CallFrame& frame_;
};

// XLA takes a struct's size to end with its last field, and accepts a greater one.
template <class T>
constexpr ffi::Prefix kPrefix{.size = sizeof(T), .extensions = nullptr};

template <size_t kIndex>
ffi::Failure* handle(ffi::CallFrame* call) {
  ffi::Extension* extension = call->prefix.extensions;
  if (extension != nullptr && extension->type == ffi::kMetadataExtension) {
    ffi::Metadata& metadata = *reinterpret_cast<ffi::MetadataExtension*>(extension)->metadata;
    metadata.version = {
        .prefix = kPrefix<ffi::Version>, .major = ffi::kMajorVersion, .minor = ffi::kMinorVersion};
    metadata.traits = 0;
    return nullptr;
  }
  ffi::Failure* failure = nullptr;
  CustomCallFrame frame(*call);
  guarded([&frame] { all_ops()[kIndex].run(frame); },
          [call, &failure](Code code, const char* message) {
            ffi::FailureArguments arguments{.prefix = kPrefix<ffi::FailureArguments>,
                                            .message = message,
                                            .code = static_cast<int>(code)};
            failure = call->api->create_failure(&arguments);
          });
  return failure;
}

bool register_call(const ffi::Api& api, const Op& op, ffi::Handler* handler) {
  ffi::Registration registration{};
  registration.prefix = kPrefix<ffi::Registration>;
  registration.name = {.characters = op.name, .length = std::strlen(op.name)};
  registration.platform = {.characters = "Host", .length = 4};
  registration.execute = handler;
  return !op.runs_in_xla || api.register_handler(&registration) == nullptr;
}

template <size_t... kIndices>
bool register_calls(std::index_sequence<kIndices...> /*unused*/) {
  auto* const get_api = framework_function<const ffi::Api*()>("XLA_FFI_GetApi");
  const ffi::Api* api = get_api != nullptr ? get_api() : nullptr;
  // The first versions had no number, and were shorter than what is read here.
  const bool is_known = api != nullptr && api->prefix.size >= sizeof(ffi::Api) &&
                        api->version.major == ffi::kMajorVersion &&
                        api->version.minor == ffi::kMinorVersion;
  return is_known && (register_call(*api, all_ops()[kIndices], handle<kIndices>) && ...);
}

}  // namespace

bool register_custom_calls() {
  static const bool is_registered = register_calls(std::make_index_sequence<kOpCount>());
  return is_registered;
}

}  // namespace hvdtape
