#include "csv.hpp"

#include <algorithm>

namespace shunter::text {
namespace {

using std::string_view;

constexpr string_view kMinusSign = "\u2212";
constexpr const char *kNoBreakSpace = "\u00a0", *kNarrowSpace = "\u202f";

bool is_blank(char c) { return c == ' ' || c == '\t' || c == '\x1a'; }  // DOS ends files with 0x1a.
bool is_newline(char c) { return c == '\n' || c == '\r'; }

string_view trim(string_view cell) {
  while (!cell.empty() && is_blank(cell.front())) cell.remove_prefix(1);
  while (!cell.empty() && is_blank(cell.back())) cell.remove_suffix(1);
  return cell;
}

Kind respell(string_view& cell, char decimal, bool grouped, std::string& scratch);

// A spreadsheet's #N/A or #VALUE!, in any language.
bool is_error_value(string_view cell) {
  if (cell.size() < 3 || cell[0] != '#' || cell.size() > 24) return false;
  const bool letter_follows = (cell[1] >= 'A' && cell[1] <= 'Z') || (cell[1] & 0x80);
  const bool is_prose = std::ranges::any_of(cell, [](char c) { return is_blank(c) || (c >= 'a' && c <= 'z'); });
  const bool is_missing = cell == "#NV" || (cell.size() <= 6 && cell.find('/') != cell.npos);
  return letter_follows && !is_prose && (cell.ends_with('!') || cell.ends_with('?') || is_missing);
}

class Reader {
 public:
  size_t line = 0, column = 0, comment_lines = 0, empty_rows = 0;
  bool quoted = false;

  Reader(string_view text, const Layout& layout) : text_(text), layout_(layout), delimiter_(layout.delimiter) {}

  // Moves to the next row that holds anything.
  bool next_row() {
    for (string_view unread; next_cell(unread);) {
    }
    while (at_ < text_.size()) {
      line = next_line_;
      column = 0;
      const size_t begin = at_;
      skip_blanks();
      if (at_comment()) {
        ++comment_lines;
        while (!is_newline(peek())) ++at_;
        end_line();
        continue;
      }
      in_row_ = true;
      string_view cell;
      while (next_cell(cell) && cell.empty()) {
      }
      // A lone "" is how a missing value is written in a file of one column.
      if (!cell.empty() || (column == 1 && quoted)) {
        at_ = begin, next_line_ = line, column = 0;
        return in_row_ = true;
      }
      empty_rows += column > 1;
    }
    return false;
  }

  bool next_cell(string_view& cell) {
    if (!in_row_) return false;
    ++column;
    skip_blanks();
    const size_t begin = at_;
    quoted = peek() == '"';
    if (quoted) skip_quoted();
    at_ = skip_range(text_, at_, '-', '9');  // No delimiter lies in this range.
    while (!ends_cell(peek())) ++at_;
    cell = trim(text_.substr(begin, at_ - begin));
    if (quoted && cell.size() > 1 && cell.ends_with('"')) cell = trim(cell.substr(1, cell.size() - 2));
    if (delimiter_ == ' ') skip_blanks();
    if (is_newline(peek())) {
      end_line();
    } else if (delimiter_ != ' ') {
      ++at_;
    }
    return true;
  }

  [[noreturn]] void fail(const char* problem, string_view cell) const {
    throw Fault{problem, {line, column}, excerpt(cell)};
  }

 private:
  char peek() const { return at_ < text_.size() ? text_[at_] : '\n'; }

  bool ends_cell(char c) const {
    return c == delimiter_ || is_newline(c) || (c == '\t' && delimiter_ == ' ');
  }

  void skip_blanks() {
    while (is_blank(peek()) && (peek() != delimiter_ || delimiter_ == ' ')) ++at_;
  }

  // A doubled quote needs no case of its own: it closes one quoted stretch and opens the next.
  void skip_quoted() {
    while (peek() == '"') {
      const size_t close = text_.find('"', at_ + 1);
      if (close == text_.npos) return;
      next_line_ += std::count(text_.begin() + at_, text_.begin() + close, '\n');
      at_ = close + 1;
    }
  }

  void end_line() {
    if (at_ < text_.size()) at_ += text_.substr(at_).starts_with("\r\n") ? 2 : 1;
    ++next_line_;
    in_row_ = false;
  }

  bool at_comment() const {
    if (peek() != '#' && peek() != '%') return false;
    // A row must not vanish because of its first cell, be that a bad one or a label such as ##ing.
    Reader rest(text_.substr(at_, text_.find_first_of("\r\n", at_) - at_), layout_);
    rest.in_row_ = true;
    string_view first;
    rest.next_cell(first);
    if (is_error_value(first)) return false;
    const bool too_narrow_to_show = first.size() > 3 && first.find_first_not_of('#') == first.npos;
    const bool could_be_label = layout_.first_column == 1 && !layout_.blank_columns && line >= layout_.first_line &&
                                std::ranges::none_of(first, is_blank);
    if (!too_narrow_to_show && !could_be_label) return true;
    const size_t width = rest.width_if_numbers();
    return !(too_narrow_to_show ? width > 1 : width == layout_.width);
  }

  // Reads to the end of the row. Gives 0 if that takes it past a word.
  size_t width_if_numbers() {
    size_t width = column;
    std::string scratch;
    for (string_view cell; next_cell(cell);) {
      if (cell.empty()) continue;
      string_view other = cell;
      if (!respell(cell, '.', true, scratch) && !respell(other, ',', true, scratch)) return 0;
      width = column;
    }
    return width;
  }

  string_view text_;
  Layout layout_;
  char delimiter_;
  size_t at_ = 0, next_line_ = 1;
  bool in_row_ = false;
};

// The kind of a token that std::from_chars reads whole.
Kind plain_kind(string_view token) {
  size_t at = !token.empty() && token[0] == '-';
  const auto digits = [&] {
    const size_t begin = at;
    at = skip_range(token, at, '0', '9');
    return at - begin;
  };
  const auto take = [&](char a, char b) {
    return at < token.size() && (token[at] == a || token[at] == b) && ++at;
  };
  size_t count = digits();
  if (count && at == token.size()) return Integer;
  if (take('.', '.')) count += digits();
  if (take('e', 'E')) {
    take('+', '-');
    if (!digits()) return NoNumber;
  }
  return count && at == token.size() ? Real : NoNumber;
}

// Removes `mark` from a token such as -1,234,567.8, if it stands between thousands.
bool ungroup(std::string& token, string_view mark) {
  const size_t begin = token.starts_with('-');
  size_t at = skip_range(token, begin, '0', '9');
  const auto at_mark = [&] { return string_view(token).substr(at).starts_with(mark); };
  if (at == begin || at > begin + 3 || token[begin] == '0' || !at_mark()) return false;
  std::string joined = token.substr(0, at);
  for (; at_mark(); at += 3) {
    at += mark.size();
    if (skip_range(token, at, '0', '9') != at + 3) return false;
    joined.append(token, at, 3);
  }
  token = joined.append(token, at);
  return true;
}

// Gives the cell's kind, and points `cell` at a spelling that `store` takes.
Kind respell(string_view& cell, char decimal, bool grouped, std::string& scratch) {
  if (const Kind kind = plain_kind(cell); kind == Integer || (kind && decimal == '.')) return kind;
  if (cell.starts_with(kMinusSign)) {
    scratch.assign(cell.substr(kMinusSign.size() - 1)).front() = '-';
  } else {
    scratch.assign(cell.substr(cell.starts_with('+') && !cell.starts_with("+-")));
  }
  if (grouped) {
    for (string_view mark : {decimal == '.' ? "," : ".", " ", "'", kNoBreakSpace, kNarrowSpace}) {
      if (ungroup(scratch, mark)) break;
    }
  }
  for (char& c : scratch) {
    if (c >= 'A' && c <= 'Z') c += 'a' - 'A';
    if (c == 'd') c = 'e';  // Fortran's exponent.
    if (c == '.' && decimal != '.') return NoNumber;
    if (c == decimal) c = '.';
  }
  cell = scratch;
  if (cell == "true" || cell == "false") return Boolean;
  const string_view word = cell.substr(cell.starts_with('-'));
  return word == "nan" || word == "inf" || word == "infinity" ? Real : plain_kind(cell);
}

// Calls `visit(reader, cell, token, kind)` for each number, checking the table's form on the way.
template <class Visit>
void walk(string_view text, const Layout& layout, Table& table, Visit visit) {
  Reader reader(text, layout);
  std::string scratch;
  while (reader.next_row()) {
    if (reader.line < layout.first_line) continue;
    for (string_view cell; reader.next_cell(cell);) {
      if (reader.column > layout.width || reader.column <= layout.blank_columns) {
        if (!cell.empty()) reader.fail("long", cell);
        table.empty_last_column |= reader.column > layout.width;
      } else if (reader.column > layout.first_column) {
        string_view token = cell;
        const Kind kind = respell(token, layout.decimal, layout.grouped, scratch);
        if (!kind) reader.fail(cell.empty() ? "empty" : "element", cell);
        visit(reader, cell, token, kind);
      }
    }
    if (reader.column++ < layout.width) reader.fail("short", "");
    ++table.rows;
  }
  table.comment_lines = reader.comment_lines;
  table.empty_rows = reader.empty_rows;
}

}  // namespace

std::vector<Row> csv_head(string_view text, char delimiter, size_t max_rows, size_t max_cells) {
  Reader reader(text, Layout{delimiter});
  std::vector<Row> rows;
  std::string scratch;
  // With a space inside, 100 200 is more likely two numbers under the wrong delimiter than one.
  const auto is_number = [&](string_view cell, char decimal) {
    return respell(cell, decimal, cell.find(' ') == cell.npos, scratch);
  };
  while (rows.size() < max_rows && reader.next_row()) {
    Row& row = rows.emplace_back();
    row.line = reader.line;
    for (string_view cell; reader.next_cell(cell);) {
      if (reader.column == 1) row.starts_quoted = reader.quoted;
      if (!cell.empty()) row.width = reader.column;
      if (reader.column > max_cells) continue;
      row.cells.push_back(excerpt(cell));
      row.kinds += cell.empty() ? ' ' : is_number(cell, '.') || is_number(cell, ',') ? 'n' : 'w';
    }
  }
  return rows;
}

Table csv_measure(string_view text, const Layout& layout) {
  Table table;
  bool mark_is_certain = layout.grouped;
  walk(text, layout, table, [&](const Reader& reader, string_view cell, string_view token, Kind kind) {
    table.kinds |= kind;
    if (table.kinds & Boolean && table.kinds != Boolean) reader.fail("mixed", cell);
    if (mark_is_certain || kind != Real || token.find('.') == token.npos) return;
    std::string digits(token);
    mark_is_certain = !ungroup(digits, ".") || plain_kind(digits) != Integer;
    if (table.doubtful_place.empty()) {
      table.doubtful_cell = excerpt(cell);
      table.doubtful_place = {reader.line, reader.column};
    }
  });
  if (mark_is_certain) table.doubtful_place.clear();
  return table;
}

void csv_fill(string_view text, const Layout& layout, const Target& target) {
  Table table;
  size_t index = 0;
  walk(text, layout, table, [&](const Reader& reader, string_view cell, string_view token, Kind) {
    if (const char* problem = store(token, target, index++)) reader.fail(problem, cell);
  });
}

}  // namespace shunter::text
