#include "planning/problem.h"

#include "steps/step.h"

namespace shunter {
namespace {

Operands read_operands(Words& words, Index first_slot) {
  Operands operands(words.next());
  for (Strided& x : operands) {
    x.slot = first_slot++;
    x.dtype = static_cast<DType>(words.next());
    x.shape = words.sizes();
    x.strides = words.sizes();
  }
  return operands;
}

}  // namespace

Problem::Problem(std::span<const Index> list) {
#define SHUNTER_MEMBER(name) &Problem::name,
  static constexpr std::array kOptions{SHUNTER_PROBLEM_OPTIONS(SHUNTER_MEMBER)};
  Words words(list);
  kind = static_cast<Kind>(words.next());
  dtype = static_cast<DType>(words.next());
  flops = static_cast<double>(words.next());
  bytes = static_cast<double>(words.next());
  inputs = read_operands(words, 0);
  outputs = read_operands(words, std::ssize(inputs));
  shape = words.sizes();
  program.resize(words.next());
  for (Operation& operation : program) {
    operation = {words.next(), static_cast<DType>(words.next()), words.sizes(), words.sizes()};
  }
  axes = words.sizes();
  widths = words.sizes();
  while (!words.finished()) {
    const auto option = kOptions.at(words.next());
    this->*option = words.next();
  }
  if (kind == Kind::kMatmul || kind == Kind::kSearch) factors.emplace(*this);
  if (kind == Kind::kConvolve) factors = Factors::of_convolution(*this);
}

}  // namespace shunter
