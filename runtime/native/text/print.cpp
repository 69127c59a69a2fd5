#include "print.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <type_traits>

namespace shunter::text {
namespace {

constexpr size_t kLongestNumber = 32;

char* put(char* out, std::string_view word) { return std::copy(word.begin(), word.end(), out); }

template <class T>
T load(const char* element) {
  T value;
  std::memcpy(&value, element, sizeof value);
  return value;
}

template <class Float>
char* put_float(char* out, Float value, std::string_view quote) {
  if (!std::isfinite(value)) {
    return put(put(put(out, quote), std::isnan(value) ? "NaN" : value > 0 ? "Infinity" : "-Infinity"), quote);
  }
  char* limit = out + kLongestNumber;
  const Float size = std::abs(value);
  // This float's shortest form becomes its neighbour in readers that go by way of a double.
  if (size == 7.038531e-26f) return std::to_chars(out, limit, static_cast<double>(value)).ptr;
  if (size != 0 && (size < Float(1e-4) || size >= Float(1e16))) {
    return std::to_chars(out, limit, value, std::chars_format::scientific).ptr;
  }
  char* end = std::to_chars(out, limit, value, std::chars_format::fixed).ptr;
  return value == static_cast<Float>(static_cast<int64_t>(value)) ? put(end, ".0") : end;
}

template <class Element>
char* put_element(char* out, const char* element, std::string_view quote) {
  if constexpr (std::is_same_v<Element, bool>) {
    return put(out, *element ? "true" : "false");
  } else if constexpr (std::is_same_v<Element, Half>) {
    return put_float(out, half_to_float(load<Half>(element).bits), quote);
  } else if constexpr (std::is_floating_point_v<Element>) {
    return put_float(out, load<Element>(element), quote);
  } else {
    return std::to_chars(out, out + kLongestNumber, load<Element>(element)).ptr;
  }
}

// `punctuate()` follows each element.
template <class Punctuate>
void print(std::string& text, std::string_view elements, DType dtype, std::string_view quote, Punctuate punctuate) {
  text.reserve(elements.size() * 3);
  with_element_type(dtype, [&]<class Element>(Element) {
    for (size_t at = 0; at + sizeof(Element) <= elements.size(); at += sizeof(Element)) {
      char number[kLongestNumber];
      text.append(number, put_element<Element>(number, elements.data() + at, quote) - number);
      punctuate();
    }
  });
}

}  // namespace

std::string print_json(std::string_view elements, DType dtype, size_t first, const std::vector<size_t>& shape) {
  if (std::count(shape.begin(), shape.end(), 0)) throw std::invalid_argument("the shape has no elements");
  const size_t rank = shape.size();
  std::string text(first == 0 ? rank : 0, '[');
  std::vector<size_t> index(rank);
  for (size_t axis = rank; axis-- > 0; first /= shape[axis]) index[axis] = first % shape[axis];
  print(text, elements, dtype, "\"", [&] {
    size_t axis = rank;
    for (; axis > 0 && ++index[axis - 1] == shape[axis - 1]; --axis) {
      index[axis - 1] = 0;
      text += ']';
    }
    if (axis == 0) return;
    text += ',';
    for (; axis < rank; ++axis) text += '[';
  });
  return text;
}

std::string print_csv(std::string_view elements, DType dtype, size_t first, size_t columns, char delimiter) {
  if (columns == 0) throw std::invalid_argument("the shape has no elements");
  std::string text;
  size_t column = first % columns;
  print(text, elements, dtype, "", [&] {
    if (++column == columns) column = 0;
    text += column ? delimiter : '\n';
  });
  return text;
}

}  // namespace shunter::text
