// The register-level part of matmul. steps/multiplier.cpp cuts a problem into cache-sized Products for these.
//
// Tiles broadcast elements of a against panels of b, a panel being kTileVectors vectors wide. a is read in
// place: a few contiguous rows stay in L1 as well as a packed copy would.
// Dots run along k in both operands, for a few rows against a transposed b.
#pragma once

#include "kernels/copy.h"
#include "kernels/terms.h"

namespace shunter {
namespace {

constexpr int kTileRows = SHUNTER_TILE_ROWS, kTileVectors = SHUNTER_TILE_VECTORS;
template <class T>
constexpr int kPanelWidth = kTileVectors * kLanes<T>;

// What tiles fetch into the cache while they work: `pace` bytes more at each step.
struct Lookahead {
  const char* next;
  Index pace;
  int tiles_done = 0;
  const void* row_of_c = nullptr;  // where the tile's first row begins, which tells it its place in the bias
};

SHUNTER_INLINE const float* residual_of(const Product& p, const void* c) {
  return p.residual + (static_cast<const float*>(c) - static_cast<const float*>(p.c));
}

// T is what is summed, and B what b's panels hold. Only the last vector may be partly outside c; b is readable to that
// vector's end. A tile of several panels takes them `spacing` apart.
template <class T, class B, int kRows, int kVectors, bool kFetches>
SHUNTER_INLINE void tile(const Product& p, const T* a, const B* b, T* c, Index last_lanes, Lookahead& lookahead,
                         Index spacing = 1) {
  const Index a_stride = p.a_stride, b_stride = p.b_stride, panel_stride = p.panel_stride, c_stride = p.c_stride;
  const auto place = [&](int v) { return v / kTileVectors * spacing * panel_stride + v % kTileVectors * kLanes<T>; };
  const auto column = [&](int v) { return v / kTileVectors * spacing * kPanelWidth<T> + v % kTileVectors * kLanes<T>; };
  // Else b itself is fetched: it may come from memory, and a tile's streams end before the hardware has learnt them.
  const Index lead =
      b_stride == kPanelWidth<T> ? 24 * kPanelWidth<T> * sizeof(T) / sizeof(B) : 4 * kVectors * kLanes<T>;
  const char* ahead = p.upcoming ? lookahead.next : reinterpret_cast<const char*>(b + lead);
  const Index pace = p.upcoming ? lookahead.pace : b_stride * sizeof(B);
  lookahead.next += lookahead.pace * p.depth;
  // Asked for at once, a large tile's lines of c would fill the buffers through which b has to come.
  constexpr bool kPaced = kVectorBytes == 64 && kRows == kTileRows;
  const auto fetch_c = [&](int r) __attribute__((always_inline)) {
    SHUNTER_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (v * sizeof(Vector<T>) % kCacheLine != 0) continue;
      __builtin_prefetch(c + r * c_stride + column(v), 1);
      if (std::is_same_v<T, float> && p.residual) __builtin_prefetch(residual_of(p, c) + r * c_stride + column(v));
    }
  };
  Vector<T> sums[kRows][kVectors];
  SHUNTER_UNROLL
  for (int r = 0; r < kRows; ++r) {
    SHUNTER_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[r][v] = Vector<T>{};
    if (!kPaced) fetch_c(r);
  }
  const auto add = [&](int r, int v)
                       __attribute__((always_inline)) { add_terms(sums[r][v], splat(a[r * a_stride]), b + place(v)); };
  const auto step = [&]() __attribute__((always_inline)) {
    SHUNTER_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (kFetches && v % kTileVectors * kLanes<T> * sizeof(B) % kCacheLine == 0 && kVectorBytes >= 32) {
        __builtin_prefetch(ahead + place(v) * sizeof(B));
      }
    }
    // The shorter side is held in registers while the longer one streams past.
    if constexpr (kRows < kVectors) {
      SHUNTER_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        SHUNTER_UNROLL
        for (int r = 0; r < kRows; ++r) add(r, v);
      }
    } else if constexpr (kVectors == 2) {
      SHUNTER_UNROLL
      for (int r = 0; r < kRows; ++r) add_terms_twice(sums[r][0], sums[r][1], splat(a[r * a_stride]), b);
    } else {
      SHUNTER_UNROLL
      for (int r = 0; r < kRows; ++r) {
        SHUNTER_UNROLL
        for (int v = 0; v < kVectors; ++v) add(r, v);
      }
    }
    ++a, b += b_stride, ahead += pace;
  };
  const T* const end = a + p.depth;
  if constexpr (kPaced) {
    // Each tile also fetches one of the next rows of a. Unrolled, the steps' prefetches would be bunched again.
    const Index steps = p.depth / kRows, below = (kRows + lookahead.tiles_done++ % kRows) * a_stride;
    _Pragma("GCC unroll 1") for (int r = 0; r < kRows; ++r) {
      fetch_c(r);
      SHUNTER_UNROLL
      for (int at = 0; at < 32; at += kLanes<T>) __builtin_prefetch(a + below + at, 0, 2);
      const T* const stop = r + 1 < kRows ? a + steps : end;
      _Pragma("GCC unroll 1") while (a < stop) step();
    }
  } else if constexpr (kVectorBytes == 64 && kFetches) {
    _Pragma("GCC unroll 1") while (a < end) step();
  } else {
#if defined(__clang__)
    // Rolled, the loop's own instructions cost a tenth on a busy host. The barrier keeps each step's loads in that
    // step, and the sums in registers; eight steps at once are far slower.
    if constexpr (kVectorBytes == 32 && kVectors == 2 && std::is_same_v<B, float>) {
      _Pragma("nounroll") for (Index left = p.depth / 4; left; --left) {
        SHUNTER_UNROLL
        for (int i = 0; i < 4; ++i) {
          step();
          asm volatile("" ::: "memory");
        }
      }
    }
#endif
    SHUNTER_UNROLL_STEPS while (a < end) step();
  }
  const auto for_each_sum = [&](auto body) __attribute__((always_inline)) {
    SHUNTER_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) body(sums[i / kVectors][i % kVectors], i / kVectors, i % kVectors);
  };
  const auto is_whole = [&](int v) { return v + 1 < kVectors || last_lanes == kLanes<T>; };
  const auto add_rows = [&](const T* rows, Index stride) __attribute__((always_inline)) {
    for_each_sum([&](Vector<T>& sum, int r, int v) __attribute__((always_inline)) {
      const T* from = rows + r * stride + column(v);
      sum += is_whole(v) ? load(from) : load_first(from, last_lanes, T{});
    });
  };
  if constexpr (kBiasOf<B> != 0) {  // see stage_byte_rows
    for_each_sum([&](Vector<T>& sum, int r, int) __attribute__((always_inline)) { sum += splat(end[r * a_stride]); });
  }
  if (p.accumulate) add_rows(c, c_stride);
  if constexpr (std::is_same_v<T, float>) {
    if (p.bias) add_rows(p.bias + (c - static_cast<const T*>(lookahead.row_of_c)), 0);
    if (p.residual) add_rows(residual_of(p, c), c_stride);
    if (p.rectifies) {
      for_each_sum([](Vector<T>& sum, int, int) __attribute__((always_inline)) { sum = sum <= 0 ? Vector<T>{} : sum; });
    }
  }
  for_each_sum([&](Vector<T>& sum, int r, int v) __attribute__((always_inline)) {
    T* out = c + r * c_stride + column(v);
    is_whole(v) ? store(out, sum) : store_first(out, sum, last_lanes);
  });
}

// The columns after the last whole panel.
template <class T, class B, int kRows, int kVectors = kTileVectors>
[[gnu::noinline]] void edge_tile(const Product& p, const T* a, const B* b, T* c, Index columns, Lookahead& lookahead) {
  const Index last_lanes = columns - (kVectors - 1) * kLanes<T>;
  if constexpr (kVectors > 1) {
    if (last_lanes <= 0) return edge_tile<T, B, kRows, kVectors - 1>(p, a, b, c, columns, lookahead);
  }
  if constexpr (kLanes<T> != 1 || kVectors < kTileVectors) {
    tile<T, B, kRows, kVectors, (kVectors > 1)>(p, a, b, c, last_lanes, lookahead);
  }
}

template <class T, class B, int kRows>
[[gnu::noinline]] void wide_edge_tiles(const Product& p, const T* a, const B* b, T* c, Index last_lanes,
                                       Lookahead& lookahead) {
  _Pragma("GCC unroll 1") for (int half = 0; half < 2; ++half, a += kRows * p.a_stride, c += kRows * p.c_stride) {
    tile<T, B, kRows, kTileVectors + 1, false>(p, a, b, c, last_lanes, lookahead);
    lookahead.row_of_c = static_cast<const T*>(lookahead.row_of_c) + kRows * p.c_stride;
  }
}

// Tiles of several panels, as many as fit; b, c and `columns` move past them. Such tiles wait for memory, which is
// fastest as several long streams, so packed panels are taken far apart. They are prefetched only where a line takes
// too many instructions for the processor to read far ahead by itself.
template <class T, class B, int kRows, int kPanels>
SHUNTER_INLINE void tiles_of_panels(const Product& p, const T* a, const B*& b, T*& c, Index& columns,
                                    Lookahead& lookahead) {
  constexpr bool kFetches = std::is_same_v<B, BytePair> || (kVectorBytes == 64 && kRows > 2);
  const Index tiles = columns / (kPanels * kPanelWidth<T>);
  const Index spacing = p.b_stride == kPanelWidth<T> ? tiles : 1, step = spacing == 1 ? kPanels : 1;
  for (Index i = 0; i < tiles * step; i += step) {
    tile<T, B, kRows, kPanels * kTileVectors, kFetches>(p, a, b + i * p.panel_stride, c + i * kPanelWidth<T>, kLanes<T>,
                                                        lookahead, spacing);
  }
  b += tiles * kPanels * p.panel_stride;
  c += tiles * kPanels * kPanelWidth<T>;
  columns -= tiles * kPanels * kPanelWidth<T>;
}

template <class T, class B, int kRows, bool kFetches = true>
[[gnu::noinline]] void tile_row(const Product& p, const T* a, T* c, Lookahead& lookahead) {
  // Few rows take enough panels at once to hide the FMA's latency, and with 32 registers as many as those hold.
  constexpr int kEnough = (8 + kRows * kTileVectors - 1) / (kRows * kTileVectors);
  constexpr int kMost = kVectorBytes == 64 ? kTileRows / kRows : kEnough;
  const B* b = static_cast<const B*>(p.b);
  Index columns = p.columns;
  lookahead.row_of_c = c;
  if constexpr (kMost > kEnough) tiles_of_panels<T, B, kRows, kMost>(p, a, b, c, columns, lookahead);
  if constexpr (kEnough > 1) tiles_of_panels<T, B, kRows, kEnough>(p, a, b, c, columns, lookahead);
  for (; columns >= kPanelWidth<T>; columns -= kPanelWidth<T>) {
    // A last vector by itself would have too few sums, so it joins the last panel in two lower tiles.
    if constexpr (kRows == 6) {
      if (const Index beyond = columns - kPanelWidth<T>; 0 < beyond && beyond <= kLanes<T>) {
        return wide_edge_tiles<T, B, kRows / 2>(p, a, b, c, beyond, lookahead);
      }
    }
    tile<T, B, kRows, kTileVectors, kFetches>(p, a, b, c, kLanes<T>, lookahead);
    b += p.panel_stride;
    c += kPanelWidth<T>;
  }
  if (columns > 0) edge_tile<T, B, kRows>(p, a, b, c, columns, lookahead);
}

template <class T, class B, int kRows = kTileRows>
SHUNTER_INLINE void tile_row_of(Index rows, const Product& p, const T* a, T* c, Lookahead& lookahead) {
  if (rows == kRows) return tile_row<T, B, kRows>(p, a, c, lookahead);
  if constexpr (kRows > 1) tile_row_of<T, B, kRows - 1>(rows, p, a, c, lookahead);
}

// The last two tiles share what is left evenly, because a thin one runs at a fraction of the speed.
SHUNTER_INLINE Index rows_of_next_tile(Index left) {
  return left > kTileRows && left < 2 * kTileRows ? (left + 1) / 2 : smaller(left, kTileRows);
}

template <class T, class B = T>
void multiply_tiles(const Product& p) {
  Lookahead lookahead{p.upcoming, 0};
  if (p.upcoming) {
    const Index tiles = (p.rows + kTileRows - 1) / kTileRows * ((p.columns + kPanelWidth<T> - 1) / kPanelWidth<T>);
    lookahead.pace = smaller((p.upcoming_bytes - 1) / (tiles * p.depth) + 1, kPanelWidth<T> * sizeof(B));
  }
  for (Index row = 0, rows; row < p.rows; row += rows) {
    rows = rows_of_next_tile(p.rows - row);
    const T* a = static_cast<const T*>(p.a) + row * p.a_stride;
    T* c = static_cast<T*>(p.c) + row * p.c_stride;
    // With AVX2, once b is in the cache, fetching it only takes the loads' turns.
    if (kVectorBytes == 32 && rows == kTileRows && row > 0 && !p.upcoming) {
      tile_row<T, B, kTileRows, (kVectorBytes != 32)>(p, a, c, lookahead);
    } else {
      tile_row_of<T, B>(rows, p, a, c, lookahead);
    }
  }
}

// Writes b as [panel][k][column], the last panel filled up with zeros.
template <class T, int kVectors = kTileVectors>
void pack_panels(void* panel_block, Matrix b, Index depth, Index columns) {
  constexpr Index kWidth = kVectors * kLanes<T>;
  T* panels = static_cast<T*>(panel_block);
  if (b.column_stride != sizeof(T)) {
    for (Index column = 0; column < columns; column += kWidth) {
      T* panel = panels + column * depth;
      if (columns - column < kWidth) __builtin_memset(panel, 0, depth * kWidth * sizeof(T));
      copy_matrix<IntegerLike<T>>({reinterpret_cast<char*>(panel), kWidth * sizeof(T), sizeof(T)}, corner(b, 0, column),
                                  depth, smaller(kWidth, columns - column));
    }
    return;
  }
  // A few rows at a time: both the reads and the writes then run along whole cache lines.
  constexpr Index kRowsAtOnce = 4;
  const Index whole = columns / kWidth * kWidth;
  for (Index first = 0; first < depth; first += kRowsAtOnce) {
    const Index last = smaller(depth, first + kRowsAtOnce);
    for (Index column = 0; column < whole; column += kWidth) {
      for (Index k = first; k < last; ++k) {
        const T* from = element<T>(b, k, column);
        __builtin_prefetch(element<T>(b, smaller(k + 2 * kRowsAtOnce, depth - 1), column));
        SHUNTER_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          store(panels + column * depth + k * kWidth + v * kLanes<T>, load(from + v * kLanes<T>));
        }
      }
    }
  }
  for (Index k = 0; whole < columns && k < depth; ++k) {
    SHUNTER_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Index column = whole + v * kLanes<T>;
      store(panels + whole * depth + k * kWidth + v * kLanes<T>,
            column < columns ? load_first(element<T>(b, k, column), columns - column, T{}) : Vector<T>{});
    }
  }
}

constexpr int kDotRows = kTileRows * kTileVectors >= 24 ? 4 : kTileRows * kTileVectors >= 12 ? 3 : 2;
constexpr int kDotColumns = 4;

// A tile's columns, from its b and c on. `upcoming` is what to fetch while one is read, in elements from b.
struct SpacedColumns {
  static constexpr bool kAlwaysFetches = false;
  Index spacing, stride, ahead;
  Index at(int column) const { return column * spacing; }
  Index upcoming(int column) const { return column * spacing * stride + ahead; }
};

struct ChosenColumns {
  static constexpr bool kAlwaysFetches = true;
  const Index *own, *next;
  Index stride;
  Index at(int column) const { return own[column]; }
  Index upcoming(int column) const { return next[column] * stride; }
};

template <class T, class B, int kRows, int kColumns, class Columns>
SHUNTER_INLINE void dot_tile(const Product& p, const T* a, const B* b, T* c, Columns columns) {
  const Index a_stride = p.a_stride, depth = p.depth;
  Vector<T> sums[kRows][kColumns] = {};
  const auto add_products = [&](Index k, auto read) __attribute__((always_inline)) {
    SHUNTER_UNROLL
    for (int column = 0; column < kColumns; ++column) {
      const Vector<T> from_b = read(b + columns.at(column) * columns.stride + k);
      if constexpr (kVectorBytes >= 32 && (kRows > 1 || Columns::kAlwaysFetches)) {
        __builtin_prefetch(b + columns.upcoming(column) + k);
      }
      SHUNTER_UNROLL
      for (int r = 0; r < kRows; ++r) sums[r][column] += read(a + r * a_stride + k) * from_b;
    }
  };
  Index k = 0;
  for (; k + kLanes<T> <= depth; k += kLanes<T>) add_products(k, [](const auto* from) { return load_widened(from); });
  if (k < depth) add_products(k, [&](const auto* from) { return load_first_widened(from, depth - k); });

  constexpr int kTogether = kColumns < kLanes<T> ? kColumns : kLanes<T>;
  SHUNTER_UNROLL
  for (int r = 0; r < kRows; ++r) {
    SHUNTER_UNROLL
    for (int first = 0; first < kColumns; first += kTogether) {
      T totals[kLanes<T>];
      store(totals, fold_each<T, kTogether>(sums[r] + first, plus));
      SHUNTER_UNROLL
      for (int i = 0; i < kTogether; ++i) {
        T& out = c[r * p.c_stride + columns.at(first + i) * p.c_column_stride];
        out = p.accumulate ? out + totals[i] : totals[i];
      }
    }
  }
}

template <class T, class B, int kColumns, int kRows = kDotRows, class Columns>
SHUNTER_INLINE void dot_columns(const Product& p, Index row, Index column, Columns columns) {
  for (; row + kRows <= p.rows; row += kRows) {
    dot_tile<T, B, kRows, kColumns>(p, static_cast<const T*>(p.a) + row * p.a_stride,
                                    static_cast<const B*>(p.b) + column * p.b_stride,
                                    static_cast<T*>(p.c) + row * p.c_stride + column * p.c_column_stride, columns);
  }
  if constexpr (kRows > 1) dot_columns<T, B, kColumns, kRows - 1>(p, row, column, columns);
}

template <class T, class B>
__attribute__((noinline)) void multiply_chosen_dots(const Product& p) {
  const Index *own = p.chosen, *end = own + p.columns;
  for (; end - own >= kDotColumns; own += kDotColumns) {
    const Index* next = own + smaller(kDotColumns, end - own - kDotColumns);
    dot_columns<T, B, kDotColumns>(p, 0, 0, ChosenColumns{own, next, p.b_stride});
  }
  for (; own < end; ++own) dot_columns<T, B, 1>(p, 0, 0, ChosenColumns{own, own, p.b_stride});
}

template <class T, class B = T>
void multiply_dots(const Product& p) {
  if (p.chosen) return multiply_chosen_dots<T, B>(p);
  const Index ahead =
      p.upcoming ? reinterpret_cast<const B*>(p.upcoming) - static_cast<const B*>(p.b) : 1024 / sizeof(B);
  const SpacedColumns adjacent{1, p.b_stride, ahead};
  // A tile's columns are far apart, so that each is one long stream for the prefetcher; an odd spacing keeps them
  // in different cache sets.
  Index spacing = p.columns / kDotColumns;
  if (spacing > 2 && spacing % 2 == 0) --spacing;
  for (Index column = 0; column < spacing; ++column)
    dot_columns<T, B, kDotColumns>(p, 0, column, SpacedColumns{spacing, p.b_stride, ahead});
  Index column = spacing * kDotColumns;
  for (; column + kDotColumns <= p.columns; column += kDotColumns)
    dot_columns<T, B, kDotColumns>(p, 0, column, adjacent);
  for (; column < p.columns; ++column) dot_columns<T, B, 1>(p, 0, column, adjacent);
}

}  // namespace
}  // namespace shunter
