#include "json.hpp"

#include <algorithm>
#include <cctype>

namespace shunter::text {
namespace {

constexpr size_t kMaxDepth = 128;

struct Cursor {
  std::string_view text;
  size_t at = 0;

  char peek() const { return at < text.size() ? text[at] : '\0'; }

  char skip_space() {
    char c;
    while ((c = peek()) == ' ' || c == '\n' || c == '\r' || c == '\t') ++at;
    return c;
  }

  bool take(char c) { return peek() == c && ++at; }

  bool take(std::string_view word) { return text.substr(at).starts_with(word) && (at += word.size()); }

  [[noreturn]] void expected(const char* what) const {
    const std::string_view before = text.substr(0, at);
    const size_t line = 1 + std::count(before.begin(), before.end(), '\n');
    throw Fault{what, {line, at - (before.rfind('\n') + 1) + 1}, excerpt(text.substr(at))};
  }

  void digits() {
    if (!is_digit(peek())) expected("a digit");
    at = skip_range(text, at, '0', '9');
  }

  void string() {
    if (!take('"')) expected("a name in double quotes");
    while (!take('"')) {
      if (static_cast<unsigned char>(peek()) < ' ') expected("a closing quote");
      if (text[at++] != '\\') continue;
      if (take('u')) {
        for (int i = 0; i < 4; ++i, ++at) {
          if (!std::isxdigit(static_cast<unsigned char>(peek()))) expected("a hex digit");
        }
      } else {
        if (std::string_view("\"\\/bfnrt").find(peek()) == text.npos) expected("an escape");
        ++at;
      }
    }
  }

  Kind number() {
    at += peek() == '-';
    if (peek() == 'I' && take("Infinity")) return Real;
    if (peek() == '0' && at + 1 < text.size() && is_digit(text[at + 1])) expected("no leading zero");
    digits();
    const size_t integer_end = at;
    if (take('.')) digits();
    if (take('e') || take('E')) {
      if (!take('+')) take('-');
      digits();
    }
    return at == integer_end ? Integer : Real;
  }

  // Passes any value but an array or object.
  Kind scalar() {
    if (peek() >= '-' && peek() <= '9') return number();
    if (take("true") || take("false")) return Boolean;
    if (take("NaN") || take("Infinity")) return Real;
    if (take("\"NaN\"") || take("\"Infinity\"") || take("\"-Infinity\"")) return Real;
    if (take("null")) return NoNumber;
    if (peek() != '"') expected("a value");
    string();
    return NoNumber;
  }
};

}  // namespace

std::vector<Member> json_members(std::string_view text, size_t limit, std::span<const Span> checked) {
  Cursor cursor{text};
  std::vector<Member> members;
  Member member{};
  std::string closers;
  while (true) {
    cursor.skip_space();
    if (closers.ends_with('}')) {
      const size_t key = cursor.at;
      cursor.string();
      if (closers.size() == 1) member = {key, cursor.at};
      cursor.skip_space();
      if (!cursor.take(':')) cursor.expected("':'");
      cursor.skip_space();
    }
    if (closers.size() == 1) member[2] = cursor.at;
    while (!checked.empty() && checked[0].first < cursor.at) checked = checked.subspan(1);
    if (!checked.empty() && checked[0].first == cursor.at) {
      cursor.at = std::clamp(checked[0].second, cursor.at, text.size());
    } else if (const char c = cursor.peek(); c == '[' || c == '{') {
      if (closers.size() == kMaxDepth) cursor.expected("less nesting");
      closers += c == '[' ? ']' : '}';
      ++cursor.at;
      cursor.skip_space();
      if (!cursor.take(closers.back())) continue;
      closers.pop_back();
    } else {
      cursor.scalar();
    }
    // A value has ended, and perhaps the containers around it.
    while (true) {
      if (closers.size() == 1 && members.size() < limit) {
        member[3] = cursor.at;
        members.push_back(member);
      }
      cursor.skip_space();
      if (closers.empty()) {
        if (cursor.at != text.size()) cursor.expected("the end of the text");
        return members;
      }
      if (cursor.take(',')) break;
      if (!cursor.take(closers.back())) cursor.expected(closers.back() == ']' ? "',' or ']'" : "',' or '}'");
      closers.pop_back();
    }
  }
}

std::pair<std::vector<size_t>, unsigned> json_measure(std::string_view text, size_t max_rank) {
  constexpr size_t unknown = SIZE_MAX;
  Cursor cursor{text};
  std::vector<size_t> shape, path;
  unsigned kinds = 0;
  // The first elements fix the rank, and the first list to close at each depth fixes that size.
  for (; cursor.skip_space() == '['; ++cursor.at) {
    if (shape.size() == max_rank) throw Fault{"rank", {}, {}};
    shape.push_back(unknown);
    path.push_back(0);
  }
  bool may_close = !path.empty();  // It may not after a comma.
  while (true) {
    const char c = cursor.skip_space();
    if (c == '[') {
      if (path.size() == shape.size())
        throw Fault{"ragged", path, "a list, where the first entry is a number"};
      path.push_back(0);
      ++cursor.at;
      may_close = true;
      continue;
    }
    if (c != ']' || !may_close) {
      if (c == '{') throw Fault{"element", path, "an object"};
      const size_t begin = cursor.at;
      const Kind kind = cursor.scalar();
      if (!kind) throw Fault{"element", path, excerpt(text.substr(begin, cursor.at - begin))};
      if (path.size() != shape.size())
        throw Fault{"ragged", path, "a number, where the first entry is a list"};
      kinds |= kind;
      if (kinds & Boolean && kinds != Boolean)
        throw Fault{"mixed", path, excerpt(text.substr(begin, cursor.at - begin))};
      if (!path.empty()) ++path.back();
    }
    // An element has ended, and perhaps the lists around it.
    while (cursor.skip_space() == ']' && !path.empty()) {
      ++cursor.at;
      const size_t length = path.back();
      path.pop_back();
      size_t& size = shape[path.size()];
      if (size == unknown) size = length;
      if (size != length) {
        throw Fault{"ragged", path,
                    "a list of " + std::to_string(length) + ", where the first has " + std::to_string(size)};
      }
      if (!path.empty()) ++path.back();
    }
    if (path.empty()) {
      if (cursor.at != text.size()) cursor.expected("the end of the text");
      return {shape, kinds};
    }
    if (!cursor.take(',')) cursor.expected("',' or ']'");
    may_close = false;
  }
}

void json_fill(std::string_view text, const Target& target) {
  const auto separates = [&](size_t at) {
    return text[at] <= '"' || text[at] == ',' || text[at] == '[' || text[at] == ']';
  };
  for (size_t begin = 0, index = 0; begin < text.size(); ++begin) {
    if (separates(begin)) continue;
    size_t end = skip_range(text, begin, '-', '9');
    while (end < text.size() && !separates(end)) ++end;
    const std::string_view token = text.substr(begin, end - begin);
    if (const char* problem = store(token, target, index)) throw Fault{problem, {index}, excerpt(token)};
    begin = end;
    ++index;
  }
}

}  // namespace shunter::text
