// Gives TensorFlow the ops, through the C interface of `tensorflow/c/kernels.h` and `ops.h`.
#include <utility>

#include "device.h"
#include "framework.h"
#include "ops.h"

namespace hvdtape {
namespace {

using std::int64_t;
using std::size_t;

struct Context;
struct KernelBuilder;
struct OpBuilder;
struct Status;
struct Tensor;
using Compute = void(void*, Context*);
using InferShapes = void(void*, Status*);
using Deallocate = void(void*, size_t, void*);
constexpr int kInt64 = 9;

bool has_all_functions = true;

template <class Function>
Function* import(const char* name) noexcept {
  auto* found = framework_function<Function>(name);
  has_all_functions = has_all_functions && found != nullptr;
  return found;
}

#define IMPORT(name, ...) auto* const name = import<__VA_ARGS__>(#name)
IMPORT(TF_NewStatus, Status*());
IMPORT(TF_DeleteStatus, void(Status*));
IMPORT(TF_SetStatus, void(Status*, int, const char*));
IMPORT(TF_GetCode, int(const Status*));
IMPORT(TF_Message, const char*(const Status*));
IMPORT(TF_DataTypeSize, size_t(int));
IMPORT(TF_NewTensor, Tensor*(int, const int64_t*, int, void*, size_t, Deallocate*, void*));
IMPORT(TF_DeleteTensor, void(Tensor*));
IMPORT(TF_TensorData, void*(const Tensor*));
IMPORT(TF_TensorByteSize, size_t(const Tensor*));
IMPORT(TF_NumDims, int(const Tensor*));
IMPORT(TF_Dim, int64_t(const Tensor*, int));
IMPORT(TF_NumInputs, int(Context*));
IMPORT(TF_NumOutputs, int(Context*));
IMPORT(TF_GetInput, void(Context*, int, Tensor**, Status*));
IMPORT(TF_SetOutput, void(Context*, int, const Tensor*, Status*));
IMPORT(TF_ExpectedOutputDataType, int(Context*, int));
IMPORT(TF_AllocateOutput, Tensor*(Context*, int, int, const int64_t*, int, size_t, Status*));
IMPORT(TF_ForwardInputOrAllocateOutput,
       Tensor*(Context*, const int*, int, int, const int64_t*, int, int*, Status*));
IMPORT(TF_OpKernelContext_Failure, void(Context*, Status*));
IMPORT(TF_NewOpDefinitionBuilder, OpBuilder*(const char*));
IMPORT(TF_OpDefinitionBuilderAddAttr, void(OpBuilder*, const char*));
IMPORT(TF_OpDefinitionBuilderAddInput, void(OpBuilder*, const char*));
IMPORT(TF_OpDefinitionBuilderAddOutput, void(OpBuilder*, const char*));
IMPORT(TF_OpDefinitionBuilderSetIsStateful, void(OpBuilder*, bool));
IMPORT(TF_OpDefinitionBuilderSetShapeInferenceFunction, void(OpBuilder*, InferShapes*));
IMPORT(TF_ShapeInferenceContextSetUnknownShape, InferShapes);
IMPORT(TF_RegisterOpDefinition, void(OpBuilder*, Status*));
IMPORT(TF_NewKernelBuilder, KernelBuilder*(const char*, const char*, void*, Compute*, void*));
IMPORT(TF_KernelBuilder_HostMemory, void(KernelBuilder*, const char*));
IMPORT(TF_RegisterKernelBuilder, void(const char*, KernelBuilder*, Status*));
#undef IMPORT

using OwnedTensor = std::unique_ptr<Tensor, void (*)(Tensor*)>;
using OwnedStatus = std::unique_ptr<Status, void (*)(Status*)>;

// TensorFlow would copy a tensor that is less aligned.
struct alignas(64) Ticket {
  int64_t number;
  std::shared_ptr<Ledger> ledger;
};

void drop_ticket(void* data, size_t /*bytes*/, void* /*unused*/) {
  const std::unique_ptr<Ticket> ticket(static_cast<Ticket*>(data));
  ticket->ledger->end_wait(ticket->number);
}

// The context keeps each input's memory alive, so those handles are dropped at once.
class KernelFrame final : public Frame {
 public:
  explicit KernelFrame(Context* context) : context_(context) {}

  size_t input_count() override { return TF_NumInputs(context_); }

  size_t result_count() override { return TF_NumOutputs(context_); }

  std::span<const std::byte> input(size_t index) override { return bytes_of(handle(index)); }

  std::span<std::byte> result(size_t index, size_t bytes) override {
    const auto length = static_cast<int64_t>(bytes / TF_DataTypeSize(type_of(index)));
    return allocate(index, {&length, 1}, bytes);
  }

  std::byte* scalar_result(size_t index) override {
    return allocate(index, {}, TF_DataTypeSize(type_of(index))).data();
  }

  void float_result(size_t index, float value) override { write(*this, index, value); }

  Operand in_place(size_t input, size_t result) override {
    OwnedTensor tensor = handle(input);
    const auto values = bytes_of(tensor);
    shape_.resize(TF_NumDims(tensor.get()));
    const auto axes = static_cast<int>(shape_.size());
    for (int axis = 0; axis < axes; ++axis) shape_[axis] = TF_Dim(tensor.get(), axis);
    tensor.reset();  // It would count as another reader.
    const auto candidate = static_cast<int>(input);
    int forwarded = 0;
    tensor =
        checked(TF_ForwardInputOrAllocateOutput(context_, &candidate, 1, static_cast<int>(result),
                                                shape_.data(), axes, &forwarded, status_.get()));
    return {
        .input = values.data(), .result = made(std::move(tensor)).data(), .bytes = values.size()};
  }

  void pass_on(size_t input, size_t result) override {
    TF_SetOutput(context_, static_cast<int>(result), handle(input).get(), status_.get());
  }

  void ticket_result(size_t index, const std::shared_ptr<Ledger>& ledger, int64_t ticket) override {
    auto* owned = new Ticket{.number = ticket, .ledger = ledger};
    const auto tensor =
        checked(TF_NewTensor(kInt64, nullptr, 0, owned, sizeof ticket, drop_ticket, nullptr));
    TF_SetOutput(context_, static_cast<int>(index), tensor.get(), status_.get());
  }

  cuda::Stream stream() override { return Device::get().compute_stream(); }

  std::shared_ptr<void> keep_memory() override {
    for (size_t index = 0; index < input_count(); ++index) results_.push_back(handle(index));
    return std::make_shared<std::vector<OwnedTensor>>(std::move(results_));
  }

  void fail(Code code, const char* message) {
    TF_SetStatus(status_.get(), static_cast<int>(code), message);
    TF_OpKernelContext_Failure(context_, status_.get());
  }

 private:
  static std::span<std::byte> bytes_of(const OwnedTensor& tensor) {
    return {static_cast<std::byte*>(TF_TensorData(tensor.get())), TF_TensorByteSize(tensor.get())};
  }

  int type_of(size_t result) {
    return TF_ExpectedOutputDataType(context_, static_cast<int>(result));
  }

  OwnedTensor handle(size_t input) {
    Tensor* tensor = nullptr;
    TF_GetInput(context_, static_cast<int>(input), &tensor, status_.get());
    return checked(tensor);
  }

  std::span<std::byte> allocate(size_t index, std::span<const int64_t> shape, size_t bytes) {
    return made(
        checked(TF_AllocateOutput(context_, static_cast<int>(index), type_of(index), shape.data(),
                                  static_cast<int>(shape.size()), bytes, status_.get())));
  }

  std::span<std::byte> made(OwnedTensor result) {
    return bytes_of(results_.emplace_back(std::move(result)));
  }

  OwnedTensor checked(Tensor* tensor) {
    OwnedTensor owned(tensor, TF_DeleteTensor);
    if (const int code = TF_GetCode(status_.get()); code != 0) {
      throw Error(static_cast<Code>(code), TF_Message(status_.get()));
    }
    return owned;
  }

  Context* context_;
  OwnedStatus status_{TF_NewStatus(), TF_DeleteStatus};
  std::vector<int64_t> shape_;
  std::vector<OwnedTensor> results_;
};

// A kernel of the C interface carries no data, so each op needs a function of its own.
template <size_t kIndex>
void compute(void* /*kernel*/, Context* context) {
  KernelFrame frame(context);
  guarded([&frame] { all_ops()[kIndex].run(frame); },
          [&frame](Code code, const char* message) { frame.fail(code, message); });
}

void register_op(const Op& op, Compute* function) {
  const OwnedStatus status(TF_NewStatus(), TF_DeleteStatus);
  OpBuilder* builder = TF_NewOpDefinitionBuilder(op.name);
  TF_OpDefinitionBuilderAddAttr(builder, "Tin: list(type) >= 0");
  TF_OpDefinitionBuilderAddAttr(builder, "Tout: list(type) >= 0");
  if (op.is_on_device) {  // Only an argument with a name can be in host memory.
    TF_OpDefinitionBuilderAddInput(builder, "token: int32");
    TF_OpDefinitionBuilderAddInput(builder, "settings: int64");
    TF_OpDefinitionBuilderAddOutput(builder, "next_token: int32");
  }
  TF_OpDefinitionBuilderAddInput(builder, "inputs: Tin");
  TF_OpDefinitionBuilderAddOutput(builder, "output: Tout");  // As XlaCallModule names it.
  // TensorFlow 2.16 takes false for true, and would then run a header after its call's messages.
  if (!op.is_pure) TF_OpDefinitionBuilderSetIsStateful(builder, true);
  TF_OpDefinitionBuilderSetShapeInferenceFunction(builder, TF_ShapeInferenceContextSetUnknownShape);
  TF_RegisterOpDefinition(builder, status.get());
  TF_RegisterKernelBuilder(op.name, TF_NewKernelBuilder(op.name, "CPU", nullptr, function, nullptr),
                           status.get());
  if (!op.is_on_device) return;
  KernelBuilder* kernel = TF_NewKernelBuilder(op.name, "GPU", nullptr, function, nullptr);
  for (const char* name : {"token", "settings", "next_token"}) {
    TF_KernelBuilder_HostMemory(kernel, name);
  }
  TF_RegisterKernelBuilder(op.name, kernel, status.get());
}

template <size_t... kIndices>
bool register_ops(std::index_sequence<kIndices...> /*unused*/) noexcept {
  if (has_all_functions) (register_op(all_ops()[kIndices], compute<kIndices>), ...);
  return has_all_functions;
}

// `tf.load_op_library` finds the ops that are registered while it loads the library.
[[maybe_unused]] const bool kIsRegistered = register_ops(std::make_index_sequence<kOpCount>());

}  // namespace
}  // namespace hvdtape
