#pragma once

#include <dlfcn.h>

namespace hvdtape {

// A function of a library that this process has loaded, or null.
template <class Function>
Function* loaded_function(const char* library, const char* name) noexcept {
  void* const loaded = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  return loaded != nullptr ? reinterpret_cast<Function*>(dlsym(loaded, name)) : nullptr;
}

// The library is built without TensorFlow, and so fits every version of it.
template <class Function>
Function* framework_function(const char* name) noexcept {
  return loaded_function<Function>("libtensorflow_framework.so.2", name);
}

}  // namespace hvdtape
