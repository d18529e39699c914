// Compiles only if the library's structs match the header of the installed TensorFlow.
#include "xla/ffi/api/c_api.h"
#include "xla_ffi.h"

namespace ffi = hvdtape::ffi;

#define SAME(ours, our_field, theirs, their_field) \
  static_assert(offsetof(ffi::ours, our_field) == offsetof(XLA_FFI_##theirs, their_field))

static_assert(ffi::kMajorVersion == XLA_FFI_API_MAJOR && ffi::kMinorVersion == XLA_FFI_API_MINOR);
static_assert(ffi::kMetadataExtension == XLA_FFI_Extension_Metadata);
#define BYTES(type, bytes) static_assert(ffi::kTypeBytes[XLA_FFI_DataType_##type] == (bytes))
BYTES(U8, 1);
BYTES(F16, 2);
BYTES(S32, 4);
BYTES(F32, 4);
BYTES(S64, 8);
BYTES(F64, 8);
SAME(StreamArguments, context, Stream_Get_Args, ctx);
SAME(StreamArguments, stream, Stream_Get_Args, stream);
SAME(Array, count, Array, size);
SAME(Array, data, Array, data);
SAME(Api, get_stream, Api, XLA_FFI_Stream_Get);
SAME(CallFrame, context, CallFrame, ctx);
SAME(CallFrame, attributes.values, CallFrame, attrs.attrs);
SAME(Extension, type, InternalExtension, type);
SAME(Version, minor, Api_Version, minor_version);
SAME(Metadata, version, Metadata, api_version);
SAME(Metadata, traits, Metadata, traits);
SAME(MetadataExtension, metadata, Metadata_Extension, metadata);
SAME(FailureArguments, message, Error_Create_Args, message);
SAME(FailureArguments, code, Error_Create_Args, errc);
SAME(Registration, name, Handler_Register_Args, name);
SAME(Registration, platform, Handler_Register_Args, platform);
SAME(Registration, execute, Handler_Register_Args, bundle.execute);
SAME(Registration, traits, Handler_Register_Args, traits);
SAME(Api, version, Api, api_version);
SAME(Api, create_failure, Api, XLA_FFI_Error_Create);
SAME(Api, register_handler, Api, XLA_FFI_Handler_Register);
SAME(Buffer, type, Buffer, dtype);
SAME(Buffer, data, Buffer, data);
SAME(Buffer, axes, Buffer, rank);
SAME(Buffer, shape, Buffer, dims);
SAME(CallFrame, api, CallFrame, api);
SAME(CallFrame, inputs.count, CallFrame, args.size);
SAME(CallFrame, inputs.buffers, CallFrame, args.args);
SAME(CallFrame, results.count, CallFrame, rets.size);
SAME(CallFrame, results.buffers, CallFrame, rets.rets);
