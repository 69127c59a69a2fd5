// Raw facts from the processor. shunter._detect interprets them.
#pragma once

#include <array>
#include <cstdint>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace shunter {

// EAX, EBX, ECX and EDX; zeros for a leaf that the CPU lacks, and off x86.
inline std::array<std::uint32_t, 4> cpuid([[maybe_unused]] std::uint32_t leaf, [[maybe_unused]] std::uint32_t subleaf) {
  std::array<std::uint32_t, 4> r{};
#if defined(__x86_64__)
  __get_cpuid_count(leaf, subleaf, &r[0], &r[1], &r[2], &r[3]);
#endif
  return r;
}

// Which register state the operating system saves; 0 where it cannot be asked.
inline std::uint64_t xcr0() {
  std::uint32_t low = 0, high = 0;
#if defined(__x86_64__)
  if (cpuid(1, 0)[2] & bit_OSXSAVE) asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
#endif
  return std::uint64_t{high} << 32 | low;
}

// AT_HWCAP on Arm Linux; 0 elsewhere.
inline std::uint64_t arm_capabilities() {
#if defined(__aarch64__) && defined(__linux__)
  return getauxval(AT_HWCAP);
#else
  return 0;
#endif
}

}  // namespace shunter
