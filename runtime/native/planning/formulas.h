// Integers as functions of a call's sizes: a straight-line program, which shunter._sizes.formulas writes.
// The first registers hold the call's sizes, and each instruction fills one more.
#pragma once

#include <array>
#include <bit>
#include <vector>

#include "steps/sizes.h"

namespace shunter {

using Registers = Integers<128>;

class Formulas {
 public:
  enum Function : Index {
    kConstant,
    kAdd,
    kMultiply,
    kDivide,
    kModulo,
    kMin,
    kMax,
    kBroadcast,
    kIsZero,
    kNotNegative,
    kSubtract,
    kBitLength,
    kTwoTo
  };
  static constexpr std::array kNames{"constant", "+",          "*",         "//",      "%",
                                     "min",      "max",        "broadcast", "is_zero", "not_negative",
                                     "-",        "bit_length", "two_to"};

  // A function and two registers; or for a constant, its value.
  using Instruction = std::array<Index, 3>;

  Formulas(const std::vector<Instruction>& instructions, std::vector<Index> guards) : guards_(std::move(guards)) {
    for (const auto& [function, a, b] : instructions) {
      if (function != kConstant) steps_.push_back({function, a, b, std::ssize(constants_)});
      constants_.push_back(function == kConstant ? a : 0);
    }
  }

  // False if a guard is 0, or a value does not exist or is too large.
  bool evaluate(std::span<const Index> sizes, Registers& registers) const {
    registers.append(sizes);
    registers.append(constants_);
    const Index* known = registers.data();
    Index* results = registers.data() + sizes.size();
    for (const auto& [function, a, b, result] : steps_) {
      if (!apply(function, known[a], known[b], results[result])) return false;
    }
    return std::ranges::all_of(guards_, [&](Index guard) { return known[guard] != 0; });
  }

 private:
  static bool apply(Index function, Index a, Index b, Index& result) {
    if (function == kAdd) return !__builtin_add_overflow(a, b, &result);
    if (function == kSubtract) return !__builtin_sub_overflow(a, b, &result);
    if (function == kBitLength || function == kTwoTo) {
      if (a < 0 || (function == kTwoTo && a > 62)) return false;
      result = function == kTwoTo ? Index{1} << a : static_cast<Index>(std::bit_width(static_cast<std::uint64_t>(a)));
      return true;
    }
    if (function == kMultiply) return !__builtin_mul_overflow(a, b, &result);
    if (function == kDivide || function == kModulo) {
      if (b == 0 || a == INT64_MIN) return false;
      if (b > 0 && std::has_single_bit(static_cast<std::uint64_t>(b))) {  // as most are, and dividing is slow
        result = function == kDivide ? a >> std::countr_zero(static_cast<std::uint64_t>(b)) : a & (b - 1);
        return true;
      }
      const bool rounds_down = a % b != 0 && (a < 0) != (b < 0);  // as Python does
      result = function == kDivide ? a / b - rounds_down : a % b + rounds_down * b;
      return true;
    }
    if (function == kBroadcast) {
      result = a == 1 ? b : a;
      return b == 1 || b == result;
    }
    result = function == kMin ? std::min(a, b) : function == kMax ? std::max(a, b) : function == kIsZero ? !a : a >= 0;
    return true;
  }

  std::vector<Index> constants_;             // for each instruction
  std::vector<std::array<Index, 4>> steps_;  // the other instructions, each with its place
  std::vector<Index> guards_;
};

}  // namespace shunter
