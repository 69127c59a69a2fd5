#include "csv.hpp"

#include <algorithm>

namespace shunter::text {
namespace {

using std::string_view;

bool is_blank(char c) { return c == ' ' || c == '\t' || c == '\x1a'; }  // DOS ends files with 0x1a.
bool is_newline(char c) { return c == '\n' || c == '\r'; }

string_view trim(string_view cell) {
  while (!cell.empty() && is_blank(cell.front())) cell.remove_prefix(1);
  while (!cell.empty() && is_blank(cell.back())) cell.remove_suffix(1);
  return cell;
}

// The kind of a token that std::from_chars reads whole.
Kind plain_kind(string_view token) {
  const size_t begin = token.starts_with('-'), point = skip_range(token, begin, '0', '9');
  if (point == token.size()) return point > begin ? Integer : NoNumber;
  const size_t end = token[point] == '.' ? skip_range(token, point + 1, '0', '9') : point;
  if (point == begin && end <= point + 1) return NoNumber;
  if (end == token.size()) return Real;
  const size_t exponent = end + 1 + (token.substr(end + 1, 1) == "+" || token.substr(end + 1, 1) == "-");
  const bool has_exponent = (token[end] == 'e' || token[end] == 'E') && exponent < token.size();
  return has_exponent && skip_range(token, exponent, '0', '9') == token.size() ? Real : NoNumber;
}

// Removes `mark` from a token such as -1,234,567.8, if it stands between thousands.
bool ungroup(std::string& token, string_view mark) {
  const size_t size = token.size(), begin = token.starts_with('-');
  size_t at = skip_range(token, begin, '0', '9');
  if (at == begin || at > begin + 3 || token[begin] == '0' || size > 1000) return false;  // No float is that long.
  const auto digits_after_mark = [&] { return skip_range(token, at + mark.size(), '0', '9') - at - mark.size(); };
  for (; token.compare(at, mark.size(), mark) == 0 && digits_after_mark() == 3; at += 3) token.erase(at, mark.size());
  return token.size() < size;
}

// Gives the cell's kind, and points `cell` at a spelling that `store` takes.
Kind respell(string_view& cell, char decimal, bool grouped, std::string& scratch) {
  if (const Kind kind = plain_kind(cell); kind == Integer || (kind && decimal == '.')) return kind;
  scratch.assign(cell.substr(cell.starts_with('+') && !cell.starts_with("+-")));
  if (cell.starts_with("\u2212")) scratch.erase(0, 2).front() = '-';  // The minus sign, of three bytes.
  for (string_view mark : {decimal == '.' ? "," : ".", " ", "'", "\u00a0", "\xa0", "\u202f"}) {  // No-break spaces too.
    if (!grouped || ungroup(scratch, mark)) break;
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

// A spreadsheet's #N/A or #VALUE!, in any language.
bool is_error_value(string_view cell) {
  if (cell.size() < 3 || cell[0] != '#' || cell.find_first_of(" abcdefghijklmnopqrstuvwxyz") != cell.npos) return false;
  return cell.ends_with('!') || cell.ends_with('?') || cell == "#NV" || (cell.size() <= 6 && cell[2] == '/');
}

// The cell's letter in `Row::kinds`.
char kind_letter(string_view cell) {
  if (cell.empty()) return ' ';
  std::string scratch;
  for (char decimal : {'.', ','}) {
    // With a space inside, 100 200 is more likely two numbers under the wrong delimiter than one.
    if (string_view token = cell; respell(token, decimal, cell.find(' ') == cell.npos, scratch)) return 'n';
  }
  for (string_view missing : {"na", "n/a", "n.a.", "<na>", "null", "none"}) {
    if (std::ranges::equal(cell, missing, [](char a, char b) { return (a | 0x20) == b; })) return 'm';
  }
  return is_error_value(cell) || cell == "\\N" || cell.find_first_not_of("-?.") == cell.npos ? 'm' : 'w';
}

class Reader {
 public:
  size_t line = 0, column = 0;
  bool marked = false;

  Reader(string_view text, const Layout& layout) : text_(text), layout_(layout) {}

  bool next_row() {
    for (string_view unread; next_cell(unread);) continue;
    line = next_line_, begin_ = at_, column = 0;
    skip_blanks();
    marked = peek() == '#' || peek() == '%';
    return in_row_ = begin_ < text_.size();
  }

  bool next_cell(string_view& cell) {
    if (!in_row_) return false;
    ++column;
    skip_blanks();
    const size_t begin = at_;
    quoted_ = peek() == '"' && skip_quoted();
    at_ = skip_range(text_, at_, '-', '9');  // No delimiter lies in this range.
    while (!ends_cell(peek())) ++at_;
    cell = trim(text_.substr(begin, at_ - begin));
    if (quoted_ && cell.ends_with('"')) cell = trim(cell.substr(1, cell.size() - 2));
    if (delimiter_ == ' ') skip_blanks();
    if (is_newline(peek())) {
      if (at_ < text_.size()) at_ += text_.substr(at_).starts_with("\r\n") ? 2 : 1;
      ++next_line_, in_row_ = false;
    } else if (delimiter_ != ' ') {
      ++at_;
    }
    return true;
  }

  // Reads the row, and describes its first cells.
  Row describe(size_t max_cells) {
    Row row{line, marked};
    for (string_view cell; next_cell(cell);) {
      if (!cell.empty()) row.width = column;
      if (column > max_cells) continue;
      row.quoted += quoted_;
      row.cells.push_back(excerpt(cell));
      row.kinds += kind_letter(cell);
    }
    const string_view whole = text_.substr(begin_, at_ - begin_);
    row.text = excerpt(whole.substr(0, whole.find_last_not_of("\r\n") + 1));
    row.fields = delimiter_ == ' ' ? std::max<size_t>(column, std::ranges::count(whole, ' ') + 1) : column;
    return row;
  }

  // A lone "" is not empty: it is how a missing value is written in a file of one column.
  bool row_is_empty() const {
    const size_t end = text_.find_first_not_of(std::string{' ', '\t', '\x1a', '"', delimiter_}, at_);
    if (end != text_.npos && !is_newline(text_[end])) return false;
    return text_.substr(at_, end - at_) != "\"\"" && !Reader(*this).describe(0).width;
  }

  [[noreturn]] void fail(const char* why, string_view cell) const { throw Fault{why, {line, column}, excerpt(cell)}; }

 private:
  char peek() const { return at_ < text_.size() ? text_[at_] : '\n'; }
  bool ends_cell(char c) const { return c == delimiter_ || is_newline(c) || (c == '\t' && delimiter_ == ' '); }

  void skip_blanks() {
    while (is_blank(peek()) && (peek() != delimiter_ || delimiter_ == ' ')) ++at_;
  }

  // Gives false if the quote is only a character of a label, as in the token "we.
  bool skip_quoted() {
    size_t close = text_.find('"', at_ + 1);
    while (close != text_.npos && text_.substr(close).starts_with("\"\"")) close = text_.find('"', close + 2);
    if (close == text_.npos) return false;
    const string_view inside = text_.substr(at_, close - at_);
    if (const size_t end = inside.find_first_of("\r\n"); end != inside.npos) {
      if (marked || (close + 1 < text_.size() && !ends_cell(text_[close + 1]))) return false;
      // A line that ends with a number may be a whole row, which must not vanish into a label.
      const string_view first = trim(inside.substr(0, end));
      if (const size_t cut = first.rfind(delimiter_); cut != first.npos && kind_letter(first.substr(cut + 1)) == 'n') {
        if (is_blank(delimiter_)) return false;
        if (layout_.width && line >= layout_.first_line) fail("quote", first);
      }
      next_line_ += std::max<size_t>(1, std::ranges::count(inside, '\n'));
    }
    at_ = close + 1;
    return true;
  }

  string_view text_;
  Layout layout_;
  char delimiter_ = layout_.delimiter;
  size_t at_ = 0, begin_ = 0, next_line_ = 1;
  bool in_row_ = false, quoted_ = false;
};

// A line that begins with # or % is a row if that could be its label, and values follow.
bool is_comment(Reader reader, const Layout& layout) {
  if (reader.line < layout.first_line) return true;
  const Row row = reader.describe(layout.first_column + 24);
  // A spreadsheet shows a bad cell as #N/A or ########.
  if (row.kinds[0] == 'm' || (row.cells[0].ends_with("####") && row.kinds.starts_with("wn"))) return false;
  const bool has_word = row.kinds.find('w', layout.first_column) != row.kinds.npos;
  const bool has_number = row.kinds.find('n', layout.first_column) != row.kinds.npos && layout.delimiter != ' ';
  const bool fits = (row.width == layout.width || row.fields == layout.width) && (has_number || !has_word);
  if (!fits || layout.first_column == layout.blank_columns) return true;
  if (row.cells[0].starts_with("# ") && layout.hash_lines == "doubt") throw Fault{"hash", {row.line, 1}, row.cells[0]};
  return row.cells[0].starts_with("# ") && layout.hash_lines == "comment";
}

// Calls `visit(reader, cell, token, kind)` for each number, checking the table's form on the way.
template <class Visit>
void walk(string_view text, const Layout& layout, Table& table, Visit visit) {
  Reader reader(text, layout);
  std::string scratch;
  size_t missing_row = 0;
  // Between blanks a label may have several words, as the token ". . ." does, if enough numbers follow to tell.
  const bool joins_words = layout.delimiter == ' ' && layout.first_column == 1 && layout.width > 2;
  while (reader.next_row()) {
    if (reader.marked && is_comment(reader, layout)) {
      ++table.comment_lines;
      continue;
    }
    if (reader.row_is_empty()) {
      const Row row = reader.describe(0);
      table.empty_rows += reader.column > 1 || (layout.width == 1 && table.rows);
      if (missing_row < layout.first_line && layout.width > 1 && row.fields == layout.width) missing_row = row.line;
      continue;
    }
    if (reader.line < layout.first_line) continue;
    if (missing_row >= layout.first_line) throw Fault{"empty", {missing_row, layout.first_column + 1}, ""};
    string_view joined;
    for (string_view cell; reader.next_cell(cell);) {
      if (reader.column > layout.width || reader.column <= layout.blank_columns) {
        if (!cell.empty()) reader.fail("long", cell);
      } else if (reader.column > layout.first_column) {
        string_view token = cell;
        if (const Kind kind = respell(token, layout.decimal, layout.grouped, scratch)) {
          visit(reader, cell, token, kind);
        } else if (joins_words && reader.column == 2 && kind_letter(cell) != 'n') {
          --reader.column, joined = cell;
        } else {
          reader.fail(cell.empty() ? "empty" : "element", cell);
        }
      }
    }
    if (reader.column < layout.width && !joined.empty()) throw Fault{"element", {reader.line, 2}, excerpt(joined)};
    if (reader.column++ < layout.width) reader.fail("short", "");
    ++table.rows;
  }
}

}  // namespace

std::vector<Row> csv_head(string_view text, char delimiter, size_t first_line, size_t max_rows, size_t max_cells) {
  Reader reader(text, Layout{delimiter});
  std::vector<Row> rows;
  for (size_t plain = 0; plain < max_rows && reader.next_row();) {
    if (reader.line < first_line || reader.row_is_empty()) continue;
    if (rows.size() > 2 * max_rows && rows.back().marked && reader.marked) rows.pop_back();  // Keeps the last comment.
    plain += !reader.marked;
    rows.push_back(reader.describe(max_cells));
  }
  return rows;
}

Table csv_measure(string_view text, const Layout& layout) {
  Table table;
  // With a mark that is unusual for the delimiter, 1.234 is in doubt until some number cannot be thousands.
  bool mark_is_certain = layout.grouped || layout.decimal == (layout.delimiter == ';' ? ',' : '.');
  Fault doubt;
  walk(text, layout, table, [&](const Reader& reader, string_view cell, string_view token, Kind kind) {
    table.kinds |= kind;
    if (table.kinds & Boolean && table.kinds != Boolean) reader.fail("mixed", cell);
    if (mark_is_certain || kind != Real || token.find('.') == token.npos) return;
    std::string digits(token);
    mark_is_certain = !ungroup(digits, ".") || plain_kind(digits) != Integer;
    if (doubt.place.empty()) doubt = Fault{"mark", {reader.line, reader.column}, excerpt(cell)};
  });
  if (!mark_is_certain && !doubt.place.empty()) throw doubt;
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
