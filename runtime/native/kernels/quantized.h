// Products with a quantized matrix, which is read as it is stored; shunter/_ops/quantized.py has the format.
//
// A lane holds a row of the matrix, and so a column of the result. Weights become floats in registers, or in panels
// for matmul's tiles. Or else x is rounded to integers, and each block of 32 terms is summed exactly.
#pragma once

#include "kernels/gemm.h"

namespace shunter {
namespace {

using Floats = Vector<float>;
using Ints = Vector<std::int32_t>;

constexpr int kPanelVectors = kQuantizedPanel / kLanes<float>;
template <int kBits>
constexpr int kWordTerms = 32 / kBits;
template <int kBits>
constexpr int kZero = 1 << (kBits - 1);  // the stored value that stands for 0
template <int kBits>
constexpr std::int32_t kZeros = static_cast<std::int32_t>(kBits == 8 ? 0x80808080 : 0x88888888);

SHUNTER_INLINE Floats to_floats(Ints whole) {
#if SHUNTER_VECTOR_BYTES
  return __builtin_convertvector(whole, Floats);
#else
  return static_cast<float>(whole);
#endif
}

// The panels of a tile: the first one's column, and how many columns apart they are.
struct Columns {
  Index first, spacing = 0;
};

// Their words and scales, from some place along k onwards. Vectors are counted through one panel after another.
struct PanelReader {
  SHUNTER_INLINE PanelReader(const QuantizedProduct& p, Columns columns)
      : words(p.values + columns.first / kQuantizedPanel * p.value_stride),
        scales(p.scales + columns.first / kQuantizedPanel * p.scale_stride),
        word_spacing(columns.spacing / kQuantizedPanel * p.value_stride),
        scale_spacing(columns.spacing / kQuantizedPanel * p.scale_stride),
        are_halves(p.has_half_scales) {}

  SHUNTER_INLINE Ints word(int v) const {
    return load(words + v / kPanelVectors * word_spacing + v % kPanelVectors * kLanes<float>);
  }
  SHUNTER_INLINE Floats scale(int v) const {
    const char* own = scales + v / kPanelVectors * scale_spacing;
    const int lane = v % kPanelVectors * kLanes<float>;
    return are_halves ? load_halves(reinterpret_cast<const Half*>(own) + lane)
                      : load(reinterpret_cast<const float*>(own) + lane);
  }
  // A line takes so many instructions that the processor does not look far ahead by itself. Further is slower.
  template <int kVectors>
  SHUNTER_INLINE void prefetch_words() const {
    constexpr Index kLinesAhead = 6;
    SHUNTER_UNROLL
    for (int panel = 0; panel < kVectors / kPanelVectors; ++panel) {
      __builtin_prefetch(words + panel * word_spacing + kLinesAhead * kQuantizedPanel);
    }
  }
  template <int kVectors>
  SHUNTER_INLINE void prefetch_scales() const {
    SHUNTER_UNROLL
    for (int panel = 0; panel < kVectors / kPanelVectors; ++panel) {
      __builtin_prefetch(scales + panel * scale_spacing + 2 * kCacheLine);
    }
  }
  SHUNTER_INLINE void skip_words(Index count) { words += count * kQuantizedPanel; }
  SHUNTER_INLINE void skip_scales(Index count) {
    scales += count * (are_halves ? sizeof(Half) : sizeof(float)) * kQuantizedPanel;
  }

  const std::int32_t* words;
  const char* scales;
  Index word_spacing, scale_spacing;
  bool are_halves;
};

// A few rows wait for memory, which is fastest as several long streams. So their tiles take
// up to four panels that lie far apart. Calls tile<vectors>(columns).
template <int kMostVectors, class Tile>
SHUNTER_INLINE void for_panels(Index first, Index last, Tile tile) {
  constexpr int kPanels = kMostVectors < 4 * kPanelVectors ? kMostVectors / kPanelVectors : 4;
  if constexpr (kPanels > 1) {
    const Index spacing = (last - first) / (kPanels * kQuantizedPanel) * kQuantizedPanel;
    for (Index column = first; column < first + spacing; column += kQuantizedPanel) {
      tile.template operator()<kPanels * kPanelVectors>(Columns{column, spacing});
    }
    for_panels<kPanels / 2 * kPanelVectors>(first + kPanels * spacing, last, tile);
  } else {
    for (; first < last; first += kQuantizedPanel) tile.template operator()<kPanelVectors>(Columns{first});
  }
}

template <int kBits, bool kHasZeros>
SHUNTER_INLINE Floats weight_in(Ints word, int term, Floats scale, Floats zero) {
  if constexpr (kBits == 16) {
    return bit_cast<Floats>(term ? word & ~0xffff : word << 16);
  } else {
    const Floats whole = to_floats((word ^ kZeros<kBits>) << (32 - kBits * (term + 1)) >> (32 - kBits));
    return (kHasZeros ? whole - zero : whole) * scale;
  }
}

// Calls use(k, term, vector, weights) for the terms from `first` to `last`, which begin words.
template <int kBits, int kVectors, bool kHasZeros = false, class Use>
SHUNTER_INLINE void for_weights(const QuantizedProduct& p, Columns columns, Index first, Index last, Use use) {
  if constexpr (kBits < 16 && !kHasZeros) {
    if (p.has_zeros) return for_weights<kBits, kVectors, true>(p, columns, first, last, use);
  }
  const Index group = p.group;
  PanelReader panels(p, columns);
  panels.skip_words(first / kWordTerms<kBits>);
  if constexpr (kBits < 16) panels.skip_scales(first / group * (1 + kHasZeros));
  const auto read_scales = [&](Floats* to) __attribute__((always_inline)) {
    SHUNTER_UNROLL
    for (int v = 0; v < kVectors; ++v) to[v] = panels.scale(v);
    panels.skip_scales(1);
  };
  for (Index k = first, end = kBits < 16 ? first - first % group + group : last; k < last; end += group) {
    Floats scales[kVectors] = {}, zeros[kVectors] = {};
    if (kBits < 16) read_scales(scales);
    if (kHasZeros) read_scales(zeros);
    for (const Index stop = smaller(end, last); k < stop; k += kWordTerms<kBits>, panels.skip_words(1)) {
      panels.prefetch_words<kVectors>();
      SHUNTER_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Ints word = panels.word(v);
        SHUNTER_UNROLL
        for (int term = 0; term < kWordTerms<kBits>; ++term) {
          use(k, term, v, weight_in<kBits, kHasZeros>(word, term, scales[v], zeros[v]));
        }
      }
    }
  }
}

template <int kRows, int kVectors>
SHUNTER_INLINE void store_tile(const QuantizedProduct& p, Index row, Columns columns,
                               const Floats (&sums)[kRows][kVectors]) {
  const Index left = p.columns - columns.first;
  SHUNTER_UNROLL
  for (int r = 0; r < kRows; ++r) {
    float* c = p.c + (row + r) * p.c_stride + columns.first;
    SHUNTER_UNROLL
    for (int v = 0; v < kVectors; v += kPanelVectors, c += columns.spacing) {
      if (left >= kQuantizedPanel) {
        __builtin_memcpy(c, sums[r] + v, kQuantizedPanel * sizeof(float));
      } else {
        __builtin_memcpy(c, sums[r] + v, left * sizeof(float));
      }
    }
  }
}

template <int kBits, int kRows, int kVectors>
[[gnu::noinline]] void float_tile(const QuantizedProduct& p, Columns columns) {
  constexpr Index kLongestSum = 256;  // as in matmul, for the same accuracy
  const float* x = reinterpret_cast<const float*>(p.x);
  const Index x_stride = p.x_stride / sizeof(float);
  Floats totals[kRows][kVectors] = {};
  for (Index first = 0; first < p.depth; first += kLongestSum) {
    Floats sums[kRows][kVectors] = {};
    const auto add = [&](Index k, int term, int v, Floats weights) __attribute__((always_inline)) {
      SHUNTER_UNROLL
      for (int r = 0; r < kRows; ++r) sums[r][v] += splat(x[r * x_stride + k + term]) * weights;
    };
    for_weights<kBits, kVectors>(p, columns, first, smaller(p.depth, first + kLongestSum), add);
    SHUNTER_UNROLL
    for (int r = 0; r < kRows; ++r) {
      SHUNTER_UNROLL
      for (int v = 0; v < kVectors; ++v) totals[r][v] += sums[r][v];
    }
  }
  store_tile(p, 0, columns, totals);
}

template <int kBits>
void multiply_few_rows(const QuantizedProduct& p) {
  with_constant<kFewQuantizedRows>(p.rows, [&]<int kRows>() {
    for_panels<(kBits == 16 ? 8 : 4) / kRows>(
        0, p.columns, [&]<int kVectors>(Columns columns) { float_tile<kBits, kRows, kVectors>(p, columns); });
  });
}

// Writes `depth` terms from `first` on as pack_panels would, for whole panels of both kinds.
template <int kBits>
void expand(float* panels, const QuantizedProduct& p, Index first, Index depth) {
  constexpr Index kWidth = kPanelWidth<float>;
  for (Index column = 0; column < p.columns; column += kQuantizedPanel) {
    float* starts[kPanelVectors];
    for (int v = 0; v < kPanelVectors; ++v) {
      const Index own = column + v * kLanes<float>;
      starts[v] = panels + own / kWidth * kWidth * depth + own % kWidth;
    }
    for_weights<kBits, kPanelVectors>(p, {column}, first, first + depth,
                                      [&](Index k, int term, int v, Floats weights) __attribute__((always_inline)) {
                                        store(starts[v] + (k - first + term) * kWidth, weights);
                                      });
  }
}

// 32 values of x as whole multiples of a unit.
template <class Whole>
struct RoundedBlock {
  float unit;
  std::int32_t offset;  // takes the weights' zero out of the sum
  Whole terms[kQuantizedBlock];
};

// A way to multiply integers has:
//   Whole           what x is rounded to
//   kParts          how many multiplications a word takes; with two, its even terms come first and then the odd ones
//   kZeroLeft       what stands for 0 in a part
//   part(word, i)   a multiplication's weights
//   add(sums, x, weights), and total(sums) as int32

#if SHUNTER_BYTE_DOTS
// With VNNI or Arm's dot products. Arm's weights are signed.
template <int kBits>
struct ByDots {
  using Whole = std::int8_t;
  static constexpr bool kTakesZeroOut = kBits == 8 && kQuadBias == 0;
  static constexpr int kParts = 8 / kBits, kZeroLeft = kTakesZeroOut ? 0 : kZero<kBits>;

  SHUNTER_INLINE static Ints part(Ints word, int i) {
    return kBits == 4 ? word >> 4 * i & 0x0f0f0f0f : kTakesZeroOut ? word ^ kZeros<kBits> : word;
  }
  SHUNTER_INLINE static void add(Ints& sums, Ints x, Ints weights) { add_quads(sums, x, weights); }
  SHUNTER_INLINE static Ints total(Ints sums) { return sums; }
};
#endif

#if defined(__AVX2__) && SHUNTER_VECTOR_BYTES >= 32
#define SHUNTER_PAIRWISE 1
using Shorts = Vector<std::uint16_t>;

// In assembly, since GCC would put the additions off, and keep more products than there are registers.
#if SHUNTER_VECTOR_BYTES == 32 || defined(__AVX512BW__)
#define SHUNTER_MULTIPLY_ADD(multiply, add, sums, x, weights) \
  Ints products;                                              \
  asm volatile(multiply " %2, %3, %1\n\t" add " %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(x), "v"(weights))
#else
#define SHUNTER_MULTIPLY_ADD(multiply, add, sums, x, weights)                                            \
  for (int half = 0; half < 2; ++half) {                                                                 \
    const auto of = [&](auto& vector) -> __m256i& { return reinterpret_cast<__m256i*>(&vector)[half]; }; \
    __m256i products;                                                                                    \
    asm(multiply " %2, %3, %1\n\t" add " %1, %0, %0"                                                     \
        : "+x"(of(sums)), "=&x"(products)                                                                \
        : "x"(of(x)), "x"(of(weights)));                                                                 \
  }
#endif

// x86 multiplies pairs. Those of two whole bytes could saturate, so for 8 bits x is int16.
template <int kBits>
struct ByPairs {
  using Whole = std::int16_t;
  static constexpr int kParts = 2, kZeroLeft = kZero<kBits>;

  SHUNTER_INLINE static Ints part(Ints word, int i) {
    return i ? bit_cast<Ints>(bit_cast<Shorts>(word) >> 8) : word & 0x00ff00ff;
  }
  SHUNTER_INLINE static void add(Ints& sums, Ints x, Ints weights) {
    SHUNTER_MULTIPLY_ADD("vpmaddwd", "vpaddd", sums, x, weights);
  }
  SHUNTER_INLINE static Ints total(Ints sums) { return sums; }
};

// A whole block's sums fit int16: each has 16 terms of at most 15 * 127.
template <>
struct ByPairs<4> {
  using Whole = std::int8_t;
  static constexpr int kParts = 2, kZeroLeft = kZero<4>;

  SHUNTER_INLINE static Ints part(Ints word, int i) { return word >> 4 * i & 0x0f0f0f0f; }
  SHUNTER_INLINE static void add(Ints& sums, Ints x, Ints weights) {
    SHUNTER_MULTIPLY_ADD("vpmaddubsw", "vpaddw", sums, x, weights);
  }
  SHUNTER_INLINE static Ints total(Ints sums) {
#if SHUNTER_VECTOR_BYTES == 32
    return bit_cast<Ints>(_mm256_madd_epi16(bit_cast<__m256i>(sums), _mm256_set1_epi16(1)));
#else
    return (sums << 16 >> 16) + (sums >> 16);
#endif
  }
};
#endif

// False if a value is so large or small, or not finite, that it has to be multiplied as a float.
template <int kBits, class Way>
bool round_row(void* out, const float* x, Index blocks) {
  using Whole = typename Way::Whole;
  constexpr float kMost = std::numeric_limits<Whole>::max();
  constexpr int kVectors = kQuantizedBlock / kLanes<float>, kTerms = kWordTerms<kBits>;
  constexpr std::int32_t kSmallest = 0x1f800000, kLargest = 0x5f800000;  // 2^-64 and 2^64
  const auto larger_bits = [](auto a, auto b) { return a > b ? a : b; };
  bool fits = true;
  for (auto* block = static_cast<RoundedBlock<Whole>*>(out); blocks > 0; --blocks, ++block, x += kQuantizedBlock) {
    Ints magnitudes{}, total{};
    SHUNTER_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      magnitudes = larger_bits(magnitudes, bit_cast<Ints>(load(x + v * kLanes<float>)) & 0x7fffffff);
    }
    const std::int32_t bits = fold_lanes<std::int32_t>(magnitudes, larger_bits);
    fits &= bits == 0 || (kSmallest <= bits && bits <= kLargest);
    const float largest = bit_cast<float>(larger_bits(bits, kSmallest)), units_in_one = kMost / largest;
    std::int32_t whole[kQuantizedBlock];
    SHUNTER_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      // The sum's last place is 1.
      Ints rounded = bit_cast<Ints>(load(x + v * kLanes<float>) * units_in_one + 0x1.8p23f) - 0x4b400000;
      total += rounded;
      if constexpr (Way::kParts == 2 && kLanes<float> >= kTerms) {
        const auto source = [](int i) { return i - i % kTerms + i % (kTerms / 2) * 2 + i % kTerms / (kTerms / 2); };
        rounded = shuffle<std::int32_t>(rounded, rounded, source, kEachLane<std::int32_t>);
      }
      store(whole + v * kLanes<float>, rounded);
    }
    for (int i = 0; i < kQuantizedBlock; ++i) {
      constexpr bool kIsInOrder = Way::kParts == 1 || kLanes<float> >= kTerms;
      block->terms[kIsInOrder ? i : i - i % kTerms + i % kTerms / 2 + i % 2 * kTerms / 2] =
          static_cast<Whole>(whole[i]);
    }
    block->unit = largest * (1 / kMost);
    block->offset = -Way::kZeroLeft * fold_lanes<std::int32_t>(total, plus);
  }
  return fits;
}

// The integer sums fill about half of the registers.
constexpr int kRoundedRows = kVectorBytes == 64 ? 8 : 4;
constexpr int kStreamedRows = 2;  // So few wait for memory.

template <int kBits, class Way, int kRows, int kVectors>
[[gnu::noinline]] void rounded_tile(const QuantizedProduct& p, Index row, Columns columns) {
  using Block = RoundedBlock<typename Way::Whole>;
  const Index x_stride = p.x_stride, blocks_in_group = p.group / kQuantizedBlock;
  const char* x = p.x + row * x_stride;
  const auto block = [&](int r)
                         __attribute__((always_inline)) { return reinterpret_cast<const Block*>(x + r * x_stride); };
  PanelReader panels(p, columns);
  Floats totals[kRows][kVectors] = {};
  for (Index left = p.depth / kQuantizedBlock, in_group = 0; left > 0; --left, x += sizeof(Block)) {
    Ints sums[kRows][kVectors] = {};
    SHUNTER_UNROLL
    for (int word = 0; word < kQuantizedBlock / kWordTerms<kBits>; ++word) {
      SHUNTER_UNROLL
      for (int part = 0; part < Way::kParts; ++part) {
        // The shorter side is held in registers while the longer one streams past.
        SHUNTER_UNROLL
        for (int i = 0; i < kRows * kVectors; ++i) {
          const int r = kRows < kVectors ? i % kRows : i / kVectors, v = kRows < kVectors ? i / kRows : i % kVectors;
          const std::int32_t terms = reinterpret_cast<const std::int32_t*>(block(r)->terms)[word * Way::kParts + part];
          Way::add(sums[r][v], splat(terms), Way::part(panels.word(v), part));
        }
        asm volatile("" ::: "memory");  // or the compiler loads far ahead, and spills what it loaded
      }
      if constexpr (kRows <= kStreamedRows) panels.prefetch_words<kVectors>();
      panels.skip_words(1);
    }
    if constexpr (kRows <= kStreamedRows) panels.prefetch_scales<kVectors>();
    SHUNTER_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats scale = panels.scale(v);
      SHUNTER_UNROLL
      for (int r = 0; r < kRows; ++r) {
        totals[r][v] += to_floats(Way::total(sums[r][v]) + block(r)->offset) * block(r)->unit * scale;
      }
    }
    if (++in_group == blocks_in_group) {
      in_group = 0;
      panels.skip_scales(1);
    }
  }
  store_tile(p, row, columns, totals);
}

template <int kBits, class Way>
void multiply_rounded(const QuantizedProduct& p) {
  if (p.rows <= kStreamedRows) {
    return with_constant<kStreamedRows>(p.rows, [&]<int kRows>() {
      for_panels<8 / kRows>(0, p.columns, [&]<int kVectors>(Columns columns) {
        rounded_tile<kBits, Way, kRows, kVectors>(p, 0, columns);
      });
    });
  }
  // A panel stays in L1 while the rows pass over it, and the next one is fetched meanwhile.
  const Index words_in_a_line = kCacheLine / sizeof(std::int32_t), tiles = (p.rows + kRoundedRows - 1) / kRoundedRows;
  const Index lines = smaller((p.value_stride / words_in_a_line + tiles - 1) / tiles, 16);
  for (Index column = 0; column < p.columns; column += kQuantizedPanel) {
    const std::int32_t* next = p.values + (column / kQuantizedPanel + 1) * p.value_stride;
    for (Index row = 0; row < p.rows; row += kRoundedRows) {
      for (Index line = 0; line < lines; ++line, next += words_in_a_line) __builtin_prefetch(next, 0, 2);
      with_constant<kRoundedRows>(smaller(kRoundedRows, p.rows - row), [&]<int kRows>() {
        rounded_tile<kBits, Way, kRows, kPanelVectors>(p, row, {column});
      });
    }
  }
}

template <int kBits, class Way>
constexpr RoundedKernels kRounded{sizeof(RoundedBlock<typename Way::Whole>), round_row<kBits, Way>,
                                  multiply_rounded<kBits, Way>};

template <int kBits>
constexpr QuantizedKernels quantized_kernels() {
  QuantizedKernels kernels{multiply_few_rows<kBits>, expand<kBits>, {}, {}};
  if constexpr (kBits < 16) {
#ifdef SHUNTER_PAIRWISE
    kernels.by_pairs = kRounded<kBits, ByPairs<kBits>>;
#endif
#if SHUNTER_BYTE_DOTS
    kernels.by_dots = kRounded<kBits, ByDots<kBits>>;
#endif
  }
  return kernels;
}

}  // namespace
}  // namespace shunter
