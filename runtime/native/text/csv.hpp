// Rows and cells of delimited text, in UTF-8 or another encoding that extends ASCII.
#pragma once

#include "numbers.hpp"

namespace shunter::text {

struct Row {
  size_t line = 0;
  bool marked = false;               // It begins with # or %, as a comment does.
  size_t width = 0;                  // Up to the last cell that holds anything.
  size_t fields = 0;                 // With the empty ones, which between spaces are one to a space.
  std::string text{};                // Cut short.
  std::vector<std::string> cells{};  // The first few, cut short.
  std::string kinds{};               // Each is a number with either decimal mark (n), missing (m), a word (w) or ' '.
  size_t quoted = 0;                 // How many of them are in quotes.
};

// The first rows that hold anything. A space as delimiter stands for any run of blanks.
std::vector<Row> csv_head(std::string_view text, char delimiter, size_t first_line, size_t max_rows, size_t max_cells);

// Where the numbers are, and how they are spelt.
struct Layout {
  char delimiter = ',';
  char decimal = '.';
  bool grouped = false;  // Thousands separators are allowed.
  size_t first_line = 1;
  size_t blank_columns = 0;  // Leading columns that must be empty.
  size_t first_column = 0;
  size_t width = 0;
  std::string hash_lines = "row";  // What a row is whose label begins with "# ": a "row", "comment" or "doubt".
};

struct Table {
  size_t rows = 0;
  unsigned kinds = 0;
  size_t comment_lines = 0, empty_rows = 0;  // Those that were skipped.
};

// A fault has the line and column, counted from 1. csv_text.py lists the problems.
Table csv_measure(std::string_view text, const Layout& layout);

// Parses a table that has been measured.
void csv_fill(std::string_view text, const Layout& layout, const Target& target);

}  // namespace shunter::text
