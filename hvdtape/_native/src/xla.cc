// Gives XLA some of the ops as custom calls, so that a step is one program.
#include <bit>
#include <string_view>
#include <utility>

#include "device.h"
#include "framework.h"
#include "group.h"
#include "ops.h"
#include "xla_ffi.h"

namespace hvdtape {
namespace {

using std::size_t;

std::span<std::byte> bytes_of(const ffi::Buffer& buffer) {
  if (std::cmp_greater_equal(buffer.type, ffi::kTypeBytes.size())) {
    throw Error(Code::kInternal, "A custom call got a type that it does not know.");
  }
  size_t bytes = ffi::kTypeBytes.at(buffer.type);
  for (const std::int64_t length : std::span(buffer.shape, buffer.axes)) bytes *= length;
  return {static_cast<std::byte*>(buffer.data), bytes};
}

// XLA takes a struct's size to end with its last field, and accepts a greater one.
template <class T>
constexpr ffi::Prefix kPrefix{.size = sizeof(T), .extensions = nullptr};

// XLA has made the results, and given some the memory of an input. The host cannot read a GPU's
// buffers, so the settings are the call's only attribute, and the tokens have no value.
class CustomCallFrame final : public Frame {
 public:
  CustomCallFrame(const ffi::CallFrame& frame, bool is_on_gpu)
      : frame_(frame), is_on_gpu_(is_on_gpu) {}

  size_t input_count() override { return frame_.inputs.count + 1; }

  size_t result_count() override { return frame_.results.count; }

  std::span<const std::byte> input(size_t index) override {
    if (index != 1) return bytes_of(*frame_.inputs.buffers[index == 0 ? 0 : index - 1]);
    const ffi::Array& settings = *frame_.attributes.values[0];
    return {static_cast<const std::byte*>(settings.data), settings.count * sizeof(std::int64_t)};
  }

  std::span<std::byte> result(size_t index, size_t bytes) override {
    const auto made = buffer(index);
    if (made.size() != bytes) throw Error(Code::kAborted, kOutOfStep);
    return made;
  }

  std::byte* scalar_result(size_t /*index*/) override { return token_.data(); }

  void float_result(size_t index, float value) override {
    if (!is_on_gpu_) {
      std::memcpy(buffer(index).data(), &value, sizeof value);
      return;
    }
    const Device& device = Device::get();
    const Device::Current current(device);
    HVDTAPE_CUDA(device, cuMemsetD32Async, reinterpret_cast<std::uintptr_t>(buffer(index).data()),
                 std::bit_cast<unsigned>(value), 1, stream());
  }

  Operand in_place(size_t from, size_t to) override {
    const auto values = input(from);
    return {.input = values.data(), .result = buffer(to).data(), .bytes = values.size()};
  }

  void pass_on(size_t from, size_t to) override {
    if (!input(from).empty() && input(from).data() != buffer(to).data()) {
      throw Error(Code::kInternal, "XLA has not given a result the memory of its input.");
    }
  }

  void ticket_result(size_t /*index*/, const std::shared_ptr<Ledger>& /*ledger*/,
                     std::int64_t /*ticket*/) override {
    throw Error(Code::kInternal, "XLA cannot hold a ticket.");
  }

  cuda::Stream stream() override {
    ffi::StreamArguments arguments{
        .prefix = kPrefix<ffi::StreamArguments>, .context = frame_.context, .stream = nullptr};
    if (is_on_gpu_ && frame_.api->get_stream(&arguments) != nullptr) {
      throw Error(Code::kInternal, "XLA has no stream for a custom call.");
    }
    Device::get().learn_compute_stream(arguments.stream);
    return arguments.stream;
  }

  std::shared_ptr<void> keep_memory() override { return nullptr; }

 private:
  [[nodiscard]] std::span<std::byte> buffer(size_t result) const {
    return bytes_of(*frame_.results.buffers[result]);
  }

  const ffi::CallFrame& frame_;
  bool is_on_gpu_;
  std::array<std::byte, sizeof(std::int32_t)> token_{};
};

template <size_t kIndex, bool kIsOnGpu>
ffi::Failure* handle(ffi::CallFrame* call) {
  ffi::Extension* extension = call->prefix.extensions;
  if (extension != nullptr && extension->type == ffi::kMetadataExtension) {
    ffi::Metadata& metadata = *reinterpret_cast<ffi::MetadataExtension*>(extension)->metadata;
    metadata.version = {
        .prefix = kPrefix<ffi::Version>, .major = ffi::kMajorVersion, .minor = ffi::kMinorVersion};
    metadata.traits = 0;  // In a command buffer, the call would be recorded once and not run again.
    return nullptr;
  }
  ffi::Failure* failure = nullptr;
  CustomCallFrame frame(*call, kIsOnGpu);
  guarded([&frame] { all_ops()[kIndex].run(frame); },
          [call, &failure](Code code, const char* message) {
            ffi::FailureArguments arguments{.prefix = kPrefix<ffi::FailureArguments>,
                                            .message = message,
                                            .code = static_cast<int>(code)};
            failure = call->api->create_failure(&arguments);
          });
  return failure;
}

template <bool kIsOnGpu, size_t... kIndices>
constexpr auto handlers(std::index_sequence<kIndices...> /*unused*/) {
  return std::array<ffi::Handler*, kOpCount>{handle<kIndices, kIsOnGpu>...};
}

ffi::Handler* handler_of(size_t index, bool for_gpu) {
  constexpr auto kIndices = std::make_index_sequence<kOpCount>();
  if (!all_ops()[index].runs_in_xla) return nullptr;
  return (for_gpu ? handlers<true>(kIndices) : handlers<false>(kIndices)).at(index);
}

bool register_call(const ffi::Api& api, size_t index, bool for_gpu) {
  const char* const name = all_ops()[index].name;
  ffi::Registration registration{};
  registration.prefix = kPrefix<ffi::Registration>;
  registration.name = {.characters = name, .length = std::strlen(name)};
  registration.platform = {.characters = for_gpu ? "CUDA" : "Host", .length = 4};
  registration.execute = handler_of(index, for_gpu);
  return registration.execute == nullptr || api.register_handler(&registration) == nullptr;
}

bool register_calls() {
  // The builds for Arm and without CUDA lack the C function, but have the C++ one behind it.
  auto* get_api = framework_function<const ffi::Api*()>("XLA_FFI_GetApi");
  if (get_api == nullptr) {
    get_api =
        loaded_function<const ffi::Api*()>("libtensorflow_cc.so.2", "_ZN3xla3ffi12GetXlaFfiApiEv");
  }
  const ffi::Api* api = get_api != nullptr ? get_api() : nullptr;
  // The first versions had no number, and were shorter than what is read here.
  bool is_known = api != nullptr && api->prefix.size >= sizeof(ffi::Api) &&
                  api->version.major == ffi::kMajorVersion &&
                  api->version.minor == ffi::kMinorVersion;
  for (size_t index = 0; index < kOpCount && is_known; ++index) {
    is_known = register_call(*api, index, false) && register_call(*api, index, true);
  }
  return is_known;
}

}  // namespace

bool register_custom_calls() {
  static const bool is_registered = register_calls();
  return is_registered;
}

void* custom_call_handler(const char* name, bool for_gpu) {
  for (size_t index = 0; index < kOpCount; ++index) {
    if (std::string_view(name) == all_ops()[index].name) {
      return reinterpret_cast<void*>(handler_of(index, for_gpu));
    }
  }
  return nullptr;
}

}  // namespace hvdtape
