#include "numbers.hpp"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>
#include <cstring>
#include <limits>
#include <stdexcept>
#include <type_traits>

namespace shunter::text {
namespace {

constexpr double kHalfOverflow = 65520;
constexpr uint16_t kHalfInfinity = 0x7c00, kHalfNan = 0x7e00, kHalfSign = 0x8000;

uint16_t half_from(double value) {
  const uint16_t sign = std::signbit(value) ? kHalfSign : 0;
  if (!std::isfinite(value)) return sign | (std::isnan(value) ? kHalfNan : kHalfInfinity);
  const int exponent = std::max(std::ilogb(value), -14);
  // The leading bit, and a carry out of rounding, both land in the exponent field.
  const auto steps = static_cast<int>(std::nearbyint(std::ldexp(std::abs(value), 10 - exponent)));
  return static_cast<uint16_t>(sign | (((exponent + 14) << 10) + steps));
}

// std::from_chars reports underflow and overflow alike.
bool is_below_one(std::string_view token) {
  const size_t mark = std::min(token.find_first_of("eE"), token.size());
  const auto point = static_cast<double>(std::min(token.find('.'), mark));
  const auto first_digit = static_cast<double>(token.find_first_of("123456789"));
  double exponent = 0;
  for (char c : token.substr(mark)) {
    if (is_digit(c)) exponent = exponent * 10 + (c - '0');
  }
  if (token.find('-', mark) != token.npos) exponent = -exponent;
  return point - first_digit + exponent < 0;
}

// Appends the digits from `at` on to `whole`, and gives the offset after them.
size_t read_digits(std::string_view token, size_t at, uint64_t& whole) {
  const size_t end = skip_range(token, at, '0', '9');
  for (uint64_t word; at + sizeof word <= end; at += sizeof word) {
    std::memcpy(&word, token.data() + at, sizeof word);
    word &= 0x0f0f0f0f0f0f0f0f;
    word = (word * 10 + (word >> 8)) & 0x00ff00ff00ff00ff;
    word = (word * 100 + (word >> 16)) & 0x0000ffff0000ffff;
    whole = whole * 100'000'000 + static_cast<uint32_t>(word * 10'000 + (word >> 32));
  }
  for (; at < end; ++at) whole = whole * 10 + (token[at] - '0');
  return end;
}

// For a plain decimal of up to 19 digits, a division of doubles is off by at most two last places. So it rounds to the
// right float unless it falls that near the middle between two.
bool parse_plain_decimal(std::string_view token, float& value) {
  static constexpr double kPowers[] = {1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,  1e8,  1e9,
                                       1e10, 1e11, 1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18, 1e19};
  constexpr uint64_t kMiddle = 1 << 28, kTooNear = 4;  // among the 29 bits that a float drops
  const size_t first = token.starts_with('-');
  uint64_t whole = 0;
  size_t at = first, decimals = 0;
  for (; at < token.size() && is_digit(token[at]); ++at) whole = whole * 10 + (token[at] - '0');
  const size_t integers = at - first;
  if (at < token.size()) {
    if (token[at] != '.' || read_digits(token, at + 1, whole) != token.size()) return false;
    decimals = token.size() - at - 1;
  }
  if (integers + decimals == 0 || integers + decimals >= std::size(kPowers)) return false;
  const double magnitude = static_cast<double>(whole) / kPowers[decimals];
  if ((std::bit_cast<uint64_t>(magnitude) - kMiddle + kTooNear) % (2 * kMiddle) <= 2 * kTooNear) return false;
  value = std::bit_cast<float>(std::bit_cast<uint32_t>(static_cast<float>(magnitude)) | uint32_t(first << 31));
  return true;
}

template <class Float>
const char* parse_float(std::string_view token, Float& value) {
  if constexpr (std::is_same_v<Float, float>) {
    if (parse_plain_decimal(token, value)) return nullptr;
  }
  if (std::from_chars(token.data(), token.data() + token.size(), value).ec == std::errc{}) return nullptr;
  value = token.starts_with('-') ? -Float{0} : Float{0};
  return is_below_one(token) ? nullptr : "overflow";
}

bool spells_exactly(std::string_view integer, double value) {
  if (std::abs(value) < 2048) return true;
  char digits[320];
  const char* end = std::to_chars(digits, std::end(digits), std::abs(value), std::chars_format::fixed, 0).ptr;
  return integer.substr(integer.find_first_not_of("-0")) == std::string_view(digits, end - digits);
}

template <class Float>
const char* store_float(std::string_view token, bool exact, std::byte* out) {
  Float value;
  if (const char* problem = parse_float(token, value)) return problem;
  const bool may_round = exact && token.size() > std::numeric_limits<Float>::digits10;
  if (may_round && !spells_exactly(token, value)) return "rounded";
  std::memcpy(out, &value, sizeof value);
  return nullptr;
}

const char* store_half(std::string_view token, bool exact, std::byte* out) {
  double value;
  if (const char* problem = parse_float(token, value)) return problem;
  if (std::isfinite(value) && std::abs(value) >= kHalfOverflow) return "overflow";
  const uint16_t bits = half_from(value);
  if (exact && half_to_float(bits) != value) return "rounded";
  std::memcpy(out, &bits, sizeof bits);
  return nullptr;
}

template <class Wide>
const char* parse_integer(std::string_view token, Wide& value) {
  const char* end = token.data() + token.size();
  const auto [stop, error] = std::from_chars(token.data(), end, value);
  if (stop == end) return error == std::errc{} ? nullptr : "overflow";
  double real;
  if (const char* problem = parse_float(token, real)) return problem;
  if (real != std::trunc(real)) return "fraction";
  if (std::is_signed_v<Wide> ? std::abs(real) >= 0x1p63 : real < 0 || real >= 0x1p64) return "overflow";
  if (std::abs(real) >= 0x1p53) return "rounded";
  value = static_cast<Wide>(real);
  return nullptr;
}

template <class Int>
const char* store_integer(std::string_view token, std::byte* out) {
  using Wide = std::conditional_t<std::is_same_v<Int, uint64_t>, uint64_t, int64_t>;
  Wide wide = 0;
  if (const char* problem = parse_integer(token, wide)) return problem;
  const auto value = static_cast<Int>(wide);
  if (static_cast<Wide>(value) != wide) return "overflow";
  std::memcpy(out, &value, sizeof value);
  return nullptr;
}

}  // namespace

float half_to_float(uint16_t bits) {
  const uint32_t magnitude = bits & ~kHalfSign;
  const float value = magnitude < kHalfInfinity ? std::bit_cast<float>(magnitude << 13) * 0x1p112f
                                                : std::bit_cast<float>(magnitude << 13 | 0x7f800000);
  return bits & kHalfSign ? -value : value;
}

const char* store(std::string_view token, const Target& target, size_t index) {
  if (token == "true") token = "1";
  if (token == "false") token = "0";
  return with_element_type(target.dtype, [&]<class Element>(Element) {
    if ((index + 1) * sizeof(Element) > target.bytes.size())
      throw std::length_error("the text has more numbers than its target");
    std::byte* out = target.bytes.data() + index * sizeof(Element);
    if constexpr (std::is_same_v<Element, Half>) {
      return store_half(token, target.exact, out);
    } else if constexpr (std::is_floating_point_v<Element>) {
      return store_float<Element>(token, target.exact, out);
    } else {
      return store_integer<Element>(token, out);
    }
  });
}

}  // namespace shunter::text
