#pragma once

#include <dlfcn.h>

namespace hvdtape {

// A C function of the TensorFlow that this process has loaded, or null. The library is built
// without TensorFlow, and so fits every version of it.
template <class Function>
Function* framework_function(const char* name) noexcept {
  static void* const framework = dlopen("libtensorflow_framework.so.2", RTLD_LAZY | RTLD_NOLOAD);
  return framework != nullptr ? reinterpret_cast<Function*>(dlsym(framework, name)) : nullptr;
}

}  // namespace hvdtape
