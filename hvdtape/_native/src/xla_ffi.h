// The part of XLA's foreign function interface that is used, as `xla/ffi/api/c_api.h` lays it out.
// A test holds these structs to that header.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace hvdtape::ffi {

// Below 1, each minor version may change the layout.
constexpr int kMajorVersion = 0;
constexpr int kMinorVersion = 4;
constexpr int kMetadataExtension = 1;

struct Failure;
struct CallFrame;
using Handler = Failure*(CallFrame*);

struct Extension {
  std::size_t size;
  int type;
  Extension* next;
};

// Every other struct starts so.
struct Prefix {
  std::size_t size;
  Extension* extensions;
};

struct Version {
  Prefix prefix;
  int major, minor;
};

struct Metadata {
  std::size_t size;
  Version version;
  std::uint32_t traits;
};

struct MetadataExtension {
  Extension extension;
  Metadata* metadata;
};

struct FailureArguments {
  Prefix prefix;
  const char* message;
  int code;
};

struct Text {
  const char* characters;
  std::size_t length;
};

struct Registration {
  Prefix prefix;
  Text name, platform;
  Handler *instantiate, *prepare, *initialize, *execute, *record;
  std::uint32_t traits;
};

struct StreamArguments {
  Prefix prefix;
  const void* context;
  void* stream;
};

struct Api {
  Prefix prefix;
  Version version;
  const void* internal;
  Failure* (*create_failure)(FailureArguments*);
  const void *describe_failure, *destroy_failure;
  Failure* (*register_handler)(Registration*);
  Failure* (*get_stream)(StreamArguments*);
};

struct Buffer {
  Prefix prefix;
  int type;
  void* data;
  std::int64_t axes;
  std::int64_t* shape;
};

struct Buffers {
  Prefix prefix;
  std::int64_t count;
  const void* kinds;
  Buffer** buffers;
};

struct Array {
  int type;
  std::size_t count;
  const void* data;
};

struct Attributes {
  Prefix prefix;
  std::int64_t count;
  const void *kinds, *names;
  Array** values;
};

struct CallFrame {
  Prefix prefix;
  const Api* api;
  const void* context;
  int stage;
  Buffers inputs, results;
  Attributes attributes;
};

// The bytes of a value, by the type of its Buffer, up to F64.
constexpr std::array<std::size_t, 13> kTypeBytes = {0, 1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8};

}  // namespace hvdtape::ffi
