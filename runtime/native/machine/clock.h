// The cycle counter, and totals of what it measured.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <limits>
#include <vector>

namespace shunter {

using Ticks = std::uint64_t;

struct Clock {
  bool counts_cycles;  // false: nanoseconds of the monotonic clock

  // Fenced on both sides, so that the work being timed cannot drift across the reading.
  Ticks now() const {
    if (counts_cycles) {
#if defined(__x86_64__)
      std::uint32_t low, high;
      asm volatile("lfence; rdtsc; lfence" : "=a"(low), "=d"(high) : : "memory");
      return Ticks{high} << 32 | low;
#elif defined(__aarch64__)
      Ticks ticks;
      asm volatile("isb; mrs %0, cntvct_el0; isb" : "=r"(ticks) : : "memory");
      return ticks;
#endif
    }
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  }
};

// Totals over all calls, and a ring of the latest durations for percentiles.
struct Tally {
  static constexpr std::size_t kRingSize = 256;

  static inline std::uint64_t made = 0;

  std::uint64_t id = made++;  // what a timeline's events call it
  std::uint64_t calls = 0;
  Ticks ticks = 0;
  double flops = 0, bytes = 0;
  std::vector<Ticks> latest = {};

  void add(Ticks duration, double call_flops, double call_bytes) {
    if (latest.size() < kRingSize) {
      latest.push_back(duration);
    } else {
      latest[calls % kRingSize] = duration;
    }
    ++calls;
    ticks += duration;
    flops += call_flops;
    bytes += call_bytes;
  }
};

// A ring of the latest events, each a tally's id, a start and a duration.
struct Timeline {
  static constexpr std::size_t kRingSize = 16384;

  std::vector<std::array<std::uint64_t, 3>> events;
  std::uint64_t count = 0;

  void add(std::uint64_t id, Ticks start, Ticks duration) {
    if (events.size() < kRingSize) events.emplace_back();
    events[count++ % kRingSize] = {id, start, duration};
  }
  void clear() { *this = {}; }
};

}  // namespace shunter
