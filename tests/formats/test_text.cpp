// Runs the text code without Python, so that sanitizers can watch it read damaged input.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>

#include "csv.hpp"
#include "json.hpp"
#include "print.hpp"

using namespace shunter::text;

#define CHECK(condition)                                         \
  if (!(condition)) {                                            \
    std::fprintf(stderr, "line %d: %s\n", __LINE__, #condition); \
    std::exit(1);                                                \
  }

namespace {

constexpr unsigned kDTypes = static_cast<unsigned>(DType::UInt64) + 1;

size_t item_size(DType dtype) {
  return with_element_type(dtype, [](auto element) { return sizeof element; });
}

std::string read_json(std::string_view text, DType dtype) {
  json_members(text, 4);
  const auto [shape, kinds] = json_measure(text, 32);
  size_t size = item_size(dtype);
  for (size_t length : shape) size *= length;
  std::string bytes(size, '\0');
  json_fill(text, {std::as_writable_bytes(std::span(bytes)), dtype, kinds == Integer});
  return bytes;
}

std::string read_csv(std::string_view text, DType dtype, Layout layout) {
  const std::vector<Row> head = csv_head(text, layout.delimiter, 1, 4, 4);
  layout.width = head.empty() ? 0 : head[0].width;
  layout.first_column = std::min(layout.first_column, layout.width);
  const Table table = csv_measure(text, layout);
  std::string bytes(table.rows * (layout.width - layout.first_column) * item_size(dtype), '\0');
  csv_fill(text, layout, {std::as_writable_bytes(std::span(bytes)), dtype, table.kinds == Integer});
  return bytes;
}

template <class Read>
std::string problem_of(Read read) {
  try {
    read();
    return "";
  } catch (const Fault& fault) {
    return fault.problem;
  }
}

void every_half_reads_back() {
  for (unsigned bits = 0; bits <= UINT16_MAX; ++bits) {
    const auto half = static_cast<uint16_t>(bits);
    if (std::isnan(half_to_float(half))) continue;
    const std::string_view bytes(reinterpret_cast<const char*>(&half), sizeof half);
    CHECK(read_json(print_json(bytes, DType::Float16, 0, {1}), DType::Float16) == bytes);
  }
}

void random_bits_read_back() {
  std::mt19937 random(0);
  for (DType dtype : {DType::Int8, DType::Int32, DType::Int64, DType::Float32, DType::Float64, DType::UInt8,
                      DType::Int16, DType::UInt16, DType::UInt32, DType::UInt64}) {
    std::string bytes(6000 * item_size(dtype), '\0');
    for (char& byte : bytes) byte = static_cast<char>(random() & 0xfe);  // Even bytes make no NaN.
    CHECK(read_json(print_json(bytes, dtype, 0, {10, 20, 30}), dtype) == bytes);
    CHECK(read_csv(print_csv(bytes, dtype, 0, 30, ','), dtype, {}) == bytes);
  }
}

void faults_are_named() {
  CHECK(problem_of([] { read_json("[[1],[2,3]]", DType::Float32); }) == "ragged");
  CHECK(problem_of([] { read_json("[16777217]", DType::Float32); }) == "rounded");
  CHECK(problem_of([] { read_json("[1e39]", DType::Float32); }) == "overflow");
  CHECK(problem_of([] { read_json(std::string(1 << 20, '['), DType::Float32); }) == "less nesting");
  for (const char* text : {"[1,]", "[,1]", "[1 2]", "[[1][2]]", "[1],[2]", "[1", "]", ""}) {
    CHECK(!problem_of([&] { json_measure(text, 32); }).empty());
  }
  const Span checked[] = {{1, 4}};
  CHECK(json_members("[[?],2]", 4, checked).size() == 2);
  CHECK(problem_of([] { read_csv("1,2\n3\n", DType::Float32, {}); }) == "short");
}

void damaged_text_is_read_or_refused() {
  const std::string samples[] = {R"([[1,-2.5e3],["NaN",-Infinity]])",
                                 R"({"a\u00e9\n":[true],"b":{}})",
                                 "# c\r\n\"1,234.5\",+2D1\r\n,,\n-inf,4,\n",
                                 "1,5;2.345,0\n3;4\n",
                                 " 1  2\n3\t1e-999",
                                 "\"a 1 2\n# 3 4\n. . . 5 6\nb\" 7 8"};
  const std::string_view alphabet = "[]{}\",:;.\\ \t\r\n#-+eE019\xe2";
  std::mt19937 random(0);
  size_t read = 0, refused = 0;
  for (int round = 0; round < 30000; ++round) {
    std::string sample = samples[random() % std::size(samples)];
    for (auto edits = random() % 3; edits > 0; --edits) {
      sample[random() % sample.size()] = alphabet[random() % alphabet.size()];
    }
    // An exact allocation has no terminator to hide a read past the end.
    const std::vector<char> exact(sample.begin(), sample.end() - random() % 2 * (random() % sample.size()));
    const std::string_view text(exact.data(), exact.size());
    const auto dtype = static_cast<DType>(random() % kDTypes);
    const Layout layout{",; \t"[random() % 4], ".,"[random() % 2], random() % 2 == 0, 1, 0, random() % 2};
    if (problem_of([&] { json_measure(text, 32); }).empty()) json_members(text, 4);  // Measuring checks the syntax.
    ++(problem_of([&] { read_json(text, dtype); }).empty() ? read : refused);
    ++(problem_of([&] { read_csv(text, dtype, layout); }).empty() ? read : refused);
  }
  CHECK(read > 100 && refused > 100);
}

}  // namespace

int main() {
  every_half_reads_back();
  random_bits_read_back();
  faults_are_named();
  damaged_text_is_read_or_refused();
}
