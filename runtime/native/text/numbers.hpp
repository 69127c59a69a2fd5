// One number from text, and the words that the JSON and CSV code share.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace shunter::text {

// An element of float16, which C++20 has no type for.
struct Half {
  uint16_t bits;
};

// In the order of TRAITS in _dtypes.py.
enum class DType : unsigned {
  Bool,
  Int8,
  Int32,
  Int64,
  Float16,
  Float32,
  Float64,
  UInt8,
  Int16,
  UInt16,
  UInt32,
  UInt64
};

// Calls `function` with a value of the dtype's element type.
template <class Function>
auto with_element_type(DType dtype, Function function) {
  switch (dtype) {
    case DType::Bool:
      return function(bool{});
    case DType::Int8:
      return function(int8_t{});
    case DType::Int32:
      return function(int32_t{});
    case DType::Int64:
      return function(int64_t{});
    case DType::Float16:
      return function(Half{});
    case DType::Float32:
      return function(float{});
    case DType::Float64:
      return function(double{});
    case DType::UInt8:
      return function(uint8_t{});
    case DType::Int16:
      return function(int16_t{});
    case DType::UInt16:
      return function(uint16_t{});
    case DType::UInt32:
      return function(uint32_t{});
    case DType::UInt64:
      return function(uint64_t{});
  }
  throw std::invalid_argument("unknown dtype code");
}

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

float half_to_float(uint16_t bits);

// Writes element `index`, and gives null or the problem: "overflow", "rounded" or "fraction".
// `token` is "true", "false", or a number as std::from_chars takes it.
const char* store(std::string_view token, const Target& target, size_t index);

}  // namespace shunter::text
