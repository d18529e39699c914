// The processor's own prefetcher stops at each page, and is too timid for lines that another core
// holds. These ask for as many bytes as are in use now, a little further on.
#pragma once

#include <cstddef>
#include <cstdint>

namespace hvdtape {

constexpr std::size_t kCacheLine = 64;

template <class Fetch>
void each_line_ahead(const std::byte* start, std::size_t bytes, std::size_t distance, Fetch fetch) {
  // As a number, because it may lie beyond the buffer. A prefetch never faults.
  const std::uintptr_t first = reinterpret_cast<std::uintptr_t>(start) + distance;
  for (std::uintptr_t line = first; line < first + bytes; line += kCacheLine) {
    fetch(reinterpret_cast<const char*>(line));  // NOLINT(performance-no-int-to-ptr)
  }
}

inline void prefetch_to_read(const std::byte* start, std::size_t bytes) {
  each_line_ahead(start, bytes, 4096, [](const char* line) { __builtin_prefetch(line); });
}

inline void prefetch_to_write(const std::byte* start, std::size_t bytes) {
  each_line_ahead(start, bytes, 2048, [](const char* line) {
#ifdef __x86_64__
    asm volatile("prefetchw (%0)" : : "r"(line));  // The builtin would only read.
#else
    __builtin_prefetch(line, 1);
#endif
  });
}

}  // namespace hvdtape
