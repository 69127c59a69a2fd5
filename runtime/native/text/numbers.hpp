// One number from text, and the words that the JSON and CSV code share.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace shunter::text {

enum class DType { Bool, Int8, Int32, Int64, Float16, Float32, Float64 };

// Bits, so that a tensor's kind is the union of its elements' kinds.
enum Kind : unsigned { NoNumber = 0, Boolean = 1, Integer = 2, Real = 4 };

// Thrown for bad input. The caller words the message.
struct Fault {
  std::string problem;
  std::vector<size_t> place;
  std::string excerpt;
};

// Where parsed numbers go.
struct Target {
  std::span<std::byte> bytes;
  DType dtype;
  bool exact;  // The text is all integers, and rounding one is a fault.
};

inline bool is_digit(char c) { return c >= '0' && c <= '9'; }

// The first offset from `at` on whose byte is not in `low`..`high`. Taking eight bytes at a time saves
// a mispredicted branch at the end of each number.
inline size_t skip_range(std::string_view text, size_t at, char low, char high) {
  static_assert(std::endian::native == std::endian::little);
  constexpr uint64_t ones = 0x0101010101010101;
  for (uint64_t word; at + sizeof word <= text.size(); at += sizeof word) {
    std::memcpy(&word, text.data() + at, sizeof word);
    const uint64_t outside = (word | (word - low * ones) | (word + (0x7f - high) * ones)) & 0x80 * ones;
    if (outside) return at + std::countr_zero(outside) / 8;
  }
  while (at < text.size() && text[at] >= low && text[at] <= high) ++at;
  return at;
}

inline std::string excerpt(std::string_view text) { return std::string(text.substr(0, 80)); }

size_t item_size(DType dtype);
float half_to_float(uint16_t bits);

// Writes element `index`, and gives null or the problem: "overflow", "rounded" or "fraction".
// `token` is "true", "false", or a number as std::from_chars takes it.
const char* store(std::string_view token, const Target& target, size_t index);

}  // namespace shunter::text
