// JSON without a tree: values stay spans of the text until they are asked for.
#pragma once

#include <array>
#include <utility>

#include "numbers.hpp"

namespace shunter::text {

// Offsets where a key and its value begin and end. An array's items have empty keys.
using Member = std::array<size_t, 4>;

// Offsets where a value begins and ends.
using Span = std::pair<size_t, size_t>;

// Checks the syntax, and gives the first `limit` members of the outermost object or array. It skips the values that
// have been `checked`, which are in order.
// A fault's problem is what was expected, and its place is the line and column.
std::vector<Member> json_members(std::string_view text, size_t limit, std::span<const Span> checked = {});

// The shape and kinds of nested lists.
// Faults: "ragged", "element", "mixed" and "rank", each with the indices of the place; and those of the syntax.
std::pair<std::vector<size_t>, unsigned> json_measure(std::string_view text, size_t max_rank);

// Parses nested lists that have been measured. A fault's place is the flat index.
void json_fill(std::string_view text, const Target& target);

}  // namespace shunter::text
