// A faster int8 product for AVX2 without VNNI, where b is mostly small, as quantized weights are.
//
// AVX2 multiplies bytes in pairs, into 16 bits, and widening those takes as long again. But with a within 128 of 0, a
// sum fits 16 bits for as long as the magnitudes of its b add up to less than 256. So a run of several steps is summed
// in 16 bits and widened once. The instruction takes a as unsigned, so a is staged plus 128, and each run begins from
// what takes that out again. Its sums may wrap on the way.
#pragma once

#include "kernels/gemm.h"

namespace shunter {
namespace {

#if SHUNTER_VECTOR_BYTES == 32 && defined(__AVX2__)
#define SHUNTER_BYTE_RUNS 1

// kSteps steps of four terms, for one panel. Its two vectors have columns 0-3 and 8-11, and 4-7 and 12-15.
template <int kSteps>
struct ByteRun {
  __m256i start[2], terms[kSteps][2];

  // Sets `start`, and says whether the sums fit. A pair of terms must not saturate either.
  SHUNTER_INLINE bool prepare() {
    __m256i excess{};
    SHUNTER_UNROLL
    for (int v = 0; v < 2; ++v) {
      __m256i bias{}, magnitudes{}, largest{};
      SHUNTER_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(terms[step][v]), _mm256_set1_epi8(1));
        magnitudes = _mm256_add_epi16(magnitudes, pairs);
        largest = _mm256_max_epu16(largest, pairs);
        bias = _mm256_sub_epi16(bias, _mm256_maddubs_epi16(_mm256_set1_epi8(-128), terms[step][v]));
      }
      start[v] = bias;
      excess |= _mm256_subs_epu16(magnitudes, _mm256_set1_epi16(255));
      excess |= _mm256_subs_epu16(largest, _mm256_set1_epi16(128));
    }
    return _mm256_testz_si256(excess, excess);
  }

  // Takes half of each term away, into a run of its own.
  SHUNTER_INLINE ByteRun split() {
    const __m256i sign = _mm256_set1_epi8(-128);
    ByteRun half;
    SHUNTER_UNROLL
    for (int i = 0; i < 2 * kSteps; ++i) {
      __m256i& whole = terms[i / 2][i % 2];
      half.terms[i / 2][i % 2] = _mm256_avg_epu8(whole ^ sign, sign) ^ sign;
      whole = _mm256_sub_epi8(whole, half.terms[i / 2][i % 2]);
    }
    return half;
  }
};

// A rewritten block: the panels' runs one after another, and for each how many steps a moves on after it.
// A run that does not fit is two, on the same steps. With more than a quarter of those, runs gain nothing.
template <int kSteps>
struct ByteRuns {
  static Index most_splits(Index runs) { return runs / 4 + 2; }

  ByteRuns(const void* block, Index steps, Index columns)
      : count((steps + kSteps - 1) / kSteps * ((columns + 15) / 16)),
        runs(static_cast<ByteRun<kSteps>*>(const_cast<void*>(block))),
        advances(reinterpret_cast<std::uint8_t*>(runs + count + most_splits(count))) {}

  Index count;  // without splits
  ByteRun<kSteps>* runs;
  std::uint8_t* advances;
};

template <int kSteps>
bool rewrite_as_runs(void* block, const void* pairs, Index pair_steps, Index columns) {
  static_assert(kPanelWidth<std::int32_t> * sizeof(BytePair) == sizeof(__m256i));
  ByteRuns<kSteps> to(block, (pair_steps + 1) / 2, columns);
  auto* from = static_cast<const __m256i*>(pairs);
  Index seen = 0, splits = 0;
  for (Index column = 0; column < columns; column += 16, from += pair_steps) {
    for (Index first = 0; first < pair_steps; first += 2 * kSteps, ++seen) {
      const auto read = [&](Index step) { return step < pair_steps ? _mm256_loadu_si256(from + step) : __m256i{}; };
      ByteRun<kSteps> run;
      SHUNTER_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const __m256i even = read(first + 2 * step), odd = read(first + 2 * step + 1);
        run.terms[step][0] = _mm256_unpacklo_epi16(even, odd);
        run.terms[step][1] = _mm256_unpackhi_epi16(even, odd);
      }
      const auto append = [&](const ByteRun<kSteps>& next, std::uint8_t advance) __attribute__((always_inline)) {
        SHUNTER_UNROLL
        for (int i = 0; i < 2 * kSteps; ++i) to.runs->terms[i / 2][i % 2] = next.terms[i / 2][i % 2];
        to.runs->start[0] = next.start[0];
        to.runs++->start[1] = next.start[1];
        *to.advances++ = advance;
      };
      if (!run.prepare()) [[unlikely]] {
        ByteRun<kSteps> half = run.split();
        // The first few runs are too small a sample to give up on.
        if (++splits > to.most_splits(smaller(seen + 32, to.count)) || !half.prepare() || !run.prepare()) return false;
        append(half, 0);
      }
      append(run, kSteps);
    }
  }
  return true;
}

void stage_unsigned_rows(Matrix to, Matrix a, Index rows, Index depth) {
  for (Index row = 0; row < rows; ++row) {
    const std::uint8_t* from = element<std::uint8_t>(a, row, 0);
    std::uint8_t* __restrict out = element<std::uint8_t>(to, row, 0);
    if (a.column_stride == 1) {
      for (Index k = 0; k < depth; ++k) out[k] = from[k] ^ 128;
    } else {
      for (Index k = 0; k < depth; ++k) out[k] = from[k * a.column_stride] ^ 128;
    }
  }
}

// The registers hold the sums of a run, so the totals stay in memory. In assembly, because from intrinsics GCC would
// keep several products at once, and spill. A last run may read past a's terms, and meets zeros there.
template <int kSteps, int kRows>
[[gnu::noinline]] void run_tiles(const Product& p, const std::int32_t* rows, std::int32_t* c, Lookahead& lookahead) {
  const ByteRuns<kSteps> block(p.b, p.depth, p.columns);
  const ByteRun<kSteps>* run = block.runs;
  const std::uint8_t* advance = block.advances;
  const Index a_stride = p.a_stride, pace = lookahead.pace;
  const char* ahead = lookahead.next;
  for (Index column = 0; column < p.columns; column += 16) {
    __m256i totals[kRows][2];
    SHUNTER_UNROLL
    for (int r = 0; r < kRows; ++r) {
      totals[r][0] = totals[r][1] = __m256i{};
      __builtin_prefetch(c + r * p.c_stride + column, 1);
    }
    for (const std::int32_t *a = rows, *end = rows + p.depth; a < end; a += *advance++, ++run, ahead += 2 * pace) {
      __builtin_prefetch(ahead);
      __builtin_prefetch(ahead + pace);
      __m256i sums[kRows][2];
      SHUNTER_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const __m256i left = run->terms[step][0], right = run->terms[step][1];
        SHUNTER_UNROLL
        for (int r = 0; r < kRows; ++r) {
          __m256i x = _mm256_set1_epi32(a[r * a_stride + step]), products;
          if (step == 0) {
            asm volatile("vpmaddubsw %3, %2, %0\n\tvpmaddubsw %4, %2, %1\n\tvpaddw %5, %0, %0\n\tvpaddw %6, %1, %1"
                         : "=&x"(sums[r][0]), "=&x"(sums[r][1])
                         : "x"(x), "x"(left), "x"(right), "m"(run->start[0]), "m"(run->start[1]));
          } else {
            asm volatile("vpmaddubsw %4, %3, %2\n\tvpmaddubsw %5, %3, %3\n\tvpaddw %2, %0, %0\n\tvpaddw %3, %1, %1"
                         : "+x"(sums[r][0]), "+x"(sums[r][1]), "=&x"(products), "+x"(x)
                         : "x"(left), "x"(right));
          }
        }
      }
      SHUNTER_UNROLL
      for (int i = 0; i < 2 * kRows; ++i) {
        asm volatile("vpmaddwd %2, %1, %1\n\tvpaddd %0, %1, %1\n\tvmovdqa %1, %0"
                     : "+m"(totals[i / 2][i % 2]), "+x"(sums[i / 2][i % 2])
                     : "x"(_mm256_set1_epi16(1)));
      }
    }
    const auto write = [&](Index first, auto in_order) __attribute__((always_inline)) {
      const Index lanes = p.columns - first, c_stride = p.c_stride;
      const bool accumulates = p.accumulate;
      SHUNTER_UNROLL
      for (int r = 0; r < kRows; ++r) {
        std::int32_t* out = c + r * c_stride + first;
        const auto total = bit_cast<Vector<std::int32_t>>(in_order(totals[r][0], totals[r][1]));
        if (lanes >= 8) [[likely]] {
          store(out, accumulates ? total + load(out) : total);
        } else if (lanes > 0) {
          store_first(out, accumulates ? total + load_first(out, lanes, 0) : total, lanes);
        }
      }
    };
    write(column, [](__m256i x, __m256i y) { return _mm256_permute2x128_si256(x, y, 0x20); });
    write(column + 8, [](__m256i x, __m256i y) { return _mm256_permute2x128_si256(x, y, 0x31); });
  }
  lookahead.next = ahead;
}

template <int kSteps>
void multiply_runs(const Product& p) {
  const Index tiles = (p.rows + kTileRows - 1) / kTileRows, runs = ByteRuns<kSteps>(p.b, p.depth, p.columns).count;
  Lookahead lookahead{static_cast<const char*>(p.b), 0};
  if (p.upcoming) lookahead = {p.upcoming, smaller(p.upcoming_bytes / (2 * tiles * runs) + 1, kCacheLine)};
  for (Index row = 0, rows; row < p.rows; row += rows) {
    rows = rows_of_next_tile(p.rows - row);
    with_constant<kTileRows>(rows, [&]<int kRows>() {
      run_tiles<kSteps, kRows>(p, static_cast<const std::int32_t*>(p.a) + row * p.a_stride,
                               static_cast<std::int32_t*>(p.c) + row * p.c_stride, lookahead);
    });
  }
}
#endif

}  // namespace
}  // namespace shunter
