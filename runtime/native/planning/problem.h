// One call as the planners take it: what to compute, and on which layouts. shunter._backends.cpu.problems writes it
// as integers. Some of those may come from formulas, which is how one decision serves many sizes.
#pragma once

#include "planning/strided.h"

namespace shunter {

// clang-format off
#define SHUNTER_PROBLEM_KINDS(X)                                                              \
  X(Map) X(Fold) X(Select) X(Softmax) X(Norm) X(Take) X(Gather) X(Scatter) X(Nonzero) X(Scan) \
  X(Sort) X(Bisect) X(Pad) X(Concat) X(Matmul) X(Search) X(Attention) X(Convolve) X(Pool) X(Quantized)
// clang-format on

// What only some kinds need, each an integer that is 0 if it is not given.
#define SHUNTER_PROBLEM_OPTIONS(X)                                                          \
  X(fold)          /* Fold, Scan, Scatter and Pool: which */                                \
  X(combines)      /* Scatter: whether it has a fold */                                     \
  X(averages)      /* Fold: whether the total is divided by the count */                    \
  X(k)             /* Select and Search: how many places */                                 \
  X(largest)       /* Select, Search and Sort: whether the largest come first */            \
  X(gives_indices) /* Sort */                                                               \
  X(after_equals)  /* Bisect */                                                             \
  X(nan_first)     /* Select and Search */                                                  \
  X(has_mask)      /* Select and Search: it is the last input */                            \
  X(swaps_results) /* Search: their last two axes */                                        \
  X(transpose_a)   /* Matmul and Search */                                                  \
  X(transpose_b)   /* Matmul and Search */                                                  \
  X(logarithm)     /* Softmax */                                                            \
  X(centred)       /* Norm */                                                               \
  X(has_weight)    /* Norm: it is the second input, and a bias is the one after that */     \
  X(bits)          /* Quantized */                                                          \
  X(rounds)        /* Quantized: whether x may be rounded */                                \
  X(has_zeros)     /* Quantized: whether each group has its zero point */                   \
  X(group)         /* Quantized: how many terms share a scale */                            \
  X(groups)        /* Convolve */                                                           \
  X(causal)        /* Attention */                                                          \
  X(diagonal)      /* Attention: if it is causal, query i sees no key after diagonal + i */ \
  X(has_number)    /* Take and Attention */                                                 \
  X(number_bits)   /* Take's or Pad's fill, a selection's worst value, Norm's eps, or Attention's scale */

// One of a straight-line program. Its result is a new register, after those of the operands.
struct Operation {
  static constexpr Index kConstant = -1, kCount = -2;

  Index opcode;  // in the kernel table, or one of the above
  DType dtype;
  Sizes inputs;
  Sizes given;  // a constant's bits; or the first of a count, and its step along each axis
};

struct Problem;

// c[batch..., m, n] = a[batch..., m, k] @ b[batch..., k, n], over the fewest batch axes.
// An axis of size 1 has the stride of one element, so that it counts as contiguous.
struct Factors {
  Factors() = default;
  explicit Factors(const Problem& problem);
  // With a matrix for each group. Nothing if each channel is a group, with one filter.
  static std::optional<Factors> of_convolution(const Problem& problem);

  Index count() const { return c.shape.without_last(2).product(); }
  Index m() const { return c.shape[-2]; }
  Index n() const { return c.shape[-1]; }
  Index k() const { return a.shape[-1]; }
  Factors transposed() const;

  Strided a, b, c;
  bool has_patches = false;        // whether a's rows are gathered from images; see steps/windows.h
  Index taps = 1, tap_stride = 0;  // b's rows come in this many runs, which start so far apart; 0 if not evenly
};

struct Problem {
#define SHUNTER_ENUMERATOR(name) k##name,
  enum class Kind { SHUNTER_PROBLEM_KINDS(SHUNTER_ENUMERATOR) };
#undef SHUNTER_ENUMERATOR

  explicit Problem(std::span<const Index> words);

  const Strided& result() const { return outputs[0]; }

  Kind kind;
  DType dtype;  // that it is computed in
  double flops, bytes;
  Operands inputs, outputs;
  Sizes shape;  // of the values that the program computes, of a product, or of a scatter's places
  std::vector<Operation> program;
  Sizes axes;
  // Of a padding, in front of each axis. For windows, each axis's taps, strides and dilations come before those.
  Sizes widths;
#define SHUNTER_FIELD(name) Index name = 0;
  SHUNTER_PROBLEM_OPTIONS(SHUNTER_FIELD)
#undef SHUNTER_FIELD
  std::optional<Factors> factors;  // of a matmul, a search or a convolution
};

}  // namespace shunter
