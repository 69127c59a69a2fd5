// One step of online softmax: a few queries against a block of keys. steps/attention.cpp makes the blocks.
//
// A panel has a query in each lane, so its scores are k @ q.T, with a row for each key. Keys are then read in place,
// and the softmax never crosses lanes. Rows are for too few queries to fill the lanes: they take matmul's dots.
#pragma once

#include "kernels/gemm.h"
#include "kernels/softmax.h"

namespace shunter {
namespace {

// Lengths and widths are mostly powers of two, and so is this tile's width, where matmul's need not be.
constexpr int kQueryVectors = kTileVectors == 3 ? 4 : kTileVectors;
constexpr int kAttentionRows = kTileRows * kTileVectors / kQueryVectors;
template <class T>
constexpr int kQueryPanel = kQueryVectors * kLanes<T>;

template <class T>
SHUNTER_INLINE T* as(char* data) {
  return reinterpret_cast<T*>(data);
}
template <class T>
SHUNTER_INLINE const T* as(const char* data) {
  return reinterpret_cast<const T*>(data);
}

// gemm.h's register tile, with a's elements at any two strides and the sums handed to put(row, vector, sum).
template <class T, int kRows, int kVectors, class Put>
SHUNTER_INLINE void strided_tile(const T* a, Index a_stride, Index a_step, const T* b, Index b_step, Index depth,
                                 Put put) {
  Vector<T> sums[kRows][kVectors] = {};
  SHUNTER_UNROLL_STEPS for (Index left = depth; left > 0; --left, a += a_step, b += b_step) {
    SHUNTER_UNROLL
    for (int r = 0; r < kRows; ++r) {
      SHUNTER_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] += splat(a[r * a_stride]) * load(b + v * kLanes<T>);
    }
  }
  SHUNTER_UNROLL
  for (int r = 0; r < kRows; ++r) {
    SHUNTER_UNROLL
    for (int v = 0; v < kVectors; ++v) put(r, v, sums[r][v]);
  }
}

// Calls body<rows>(first) for tiles that cover `count` rows. The last few are even, because a thin one is slow.
template <class Body>
SHUNTER_INLINE void for_tiles(Index count, Body body) {
  for (Index first = 0, rows; first < count; first += rows) {
    const Index left = count - first;
    rows = left >= 3 * kAttentionRows  ? kAttentionRows
           : left > 2 * kAttentionRows ? (left + 2) / 3
           : left > kAttentionRows     ? (left + 1) / 2
                                       : left;
    with_constant<kAttentionRows>(rows, [&]<int kRows>() { body.template operator()<kRows>(first); });
  }
}

template <class T>
SHUNTER_INLINE Vector<T> biased(Vector<T> score, Vector<T> bias) {
  return bias == -kInfinity<T> ? bias : score + bias;
}

// Also finds each query's largest score, on units that the products leave idle.
template <class T, int kVectors>
[[gnu::noinline]] void score_panel(const AttentionBlock& block, Vector<T>* __restrict largest) {
  const Index key_stride = block.key_stride, width = block.width;
  const T *queries = as<T>(block.queries), *keys = as<T>(block.keys);
  T* scores = as<T>(block.scores);
  for (int v = 0; v < kVectors; ++v) largest[v] = splat(-kInfinity<T>);
  for_tiles(block.key_count, [&]<int kRows>(Index key) {
    T* tile_scores = scores + key * kQueryPanel<T>;
    strided_tile<T, kRows, kVectors>(keys + key * key_stride, key_stride, 1, queries, kQueryPanel<T>, width,
                                     [&](int r, int v, Vector<T> sum) {
                                       store(tile_scores + r * kQueryPanel<T> + v * kLanes<T>, sum);
                                       largest[v] = larger(sum, largest[v]);
                                     });
  });
}

template <class T>
SHUNTER_INLINE Vector<T> largest_in_column(const T* scores, Index keys) {
  const auto score = [&](Index key) __attribute__((always_inline)) { return load(scores + key * kQueryPanel<T>); };
  Vector<T> largest = splat(-kInfinity<T>);
  Index key = 0;
  for (; key + 4 <= keys; key += 4) {
    largest = larger(larger(larger(score(key), score(key + 1)), larger(score(key + 2), score(key + 3))), largest);
  }
  for (; key < keys; ++key) largest = larger(score(key), largest);
  return largest;
}

template <class T>
void mask_panel(const AttentionBlock& block, Vector<T>* largest) {
  constexpr int kSide = kLanes<T>;
  T* scores = as<T>(block.scores);
  const T* bias = as<T>(block.bias);
  const Index keys = block.key_count, bias_stride = block.bias_stride;
  for (Index query = 0; query < block.query_count; query += kSide) {
    const auto add = [&](Index key, Vector<T> term) __attribute__((always_inline)) {
      T* place = scores + key * kQueryPanel<T> + query;
      store(place, biased<T>(load(place), term));
    };
    for (Index key = 0; bias && bias_stride == 0 && key < keys; ++key) add(key, splat(bias[key]));
    for (Index key = 0; bias && bias_stride != 0 && key < keys; key += kSide) {
      Vector<T> square[kSide];
      SHUNTER_UNROLL
      for (int i = 0; i < kSide; ++i) square[i] = load(bias + (query + i) * bias_stride + key);
      transpose<T>(square);
      SHUNTER_UNROLL
      for (int i = 0; i < kSide; ++i) add(key + i, square[i]);
    }
    T lanes[kSide];
    for (int i = 0; i < kSide; ++i) lanes[i] = static_cast<T>(i);
    const Index diagonal = block.diagonal + query;
    for (Index key = diagonal < 0 ? 0 : diagonal + 1; key < keys; ++key) {
      T* place = scores + key * kQueryPanel<T> + query;
      store(place, load(lanes) < static_cast<T>(key - diagonal) ? splat(-kInfinity<T>) : load(place));
    }
    largest[query / kSide] = largest_in_column(scores + query, keys);
  }
}

// Turns scores into weights, and gives the factor by which each query's earlier weights shrink.
template <class T>
[[gnu::noinline]] void weigh_panel(const AttentionBlock& block, const Vector<T>* block_largest, T* shrinkage) {
  constexpr int kGroup = 4;
  const Index keys = block.key_count;
  const Vector<T> floor = exp_floor<T>();
  for (Index query = 0; query < block.query_count; query += kLanes<T>) {
    const Vector<T> before = load(as<T>(block.state.largest) + query);
    const Vector<T> largest = larger(block_largest[query / kLanes<T>], before);
    T* scores = as<T>(block.scores) + query;
    Vector<T> total{};
    const auto weigh = [&]<int kCount>() __attribute__((always_inline)) {
      Vector<T> weights[kCount], sum{};
      SHUNTER_UNROLL
      for (int i = 0; i < kCount; ++i) weights[i] = load(scores + i * kQueryPanel<T>) - largest;
      exp_each<T, kCount>(weights, floor);
      SHUNTER_UNROLL
      for (int i = 0; i < kCount; ++i) {
        store(scores + i * kQueryPanel<T>, weights[i]);
        sum = i == 0 ? weights[i] : sum + weights[i];
      }
      total += sum;
      scores += kCount * kQueryPanel<T>;
    };
    Index left = keys;
    for (; left >= kGroup; left -= kGroup) weigh.template operator()<kGroup>();
    for (; left > 0; --left) weigh.template operator()<1>();

    const Vector<T> factor = Math<T>::exp_nonpositive(before - largest);
    T* totals = as<T>(block.state.totals) + query;
    store(totals, load(totals) * factor + total);
    store(as<T>(block.state.largest) + query, largest);
    store(shrinkage + query, factor);
  }
}

template <class T, int kVectors>
[[gnu::noinline]] void sum_value_panel(const AttentionBlock& block, const T* shrinkage, const T* values, T* sums) {
  const Index sum_stride = block.state.sum_stride;
  for_tiles(block.query_count, [&]<int kRows>(Index query) {
    T* tile_sums = sums + query * sum_stride;
    SHUNTER_UNROLL
    for (int r = 0; r < kRows; ++r) __builtin_prefetch(tile_sums + r * sum_stride, 1);
    strided_tile<T, kRows, kVectors>(as<T>(block.scores) + query, 1, kQueryPanel<T>, values, block.value_stride,
                                     block.key_count, [&](int r, int v, Vector<T> sum) {
                                       T* place = tile_sums + r * sum_stride + v * kLanes<T>;
                                       store(place, load(place) * shrinkage[query + r] + sum);
                                     });
  });
}

template <class T>
void attend_panel(const AttentionBlock& block) {
  const auto vectors = [](Index lanes) { return smaller(kQueryVectors, (lanes + kLanes<T> - 1) / kLanes<T>); };
  Vector<T> largest[kQueryVectors];
  with_constant<kQueryVectors>(vectors(block.query_count),
                               [&]<int kVectors>() { score_panel<T, kVectors>(block, largest); });
  if (block.bias || block.diagonal + 1 < block.key_count) mask_panel<T>(block, largest);
  T shrinkage[kQueryPanel<T>];
  weigh_panel<T>(block, largest, shrinkage);
  for (Index column = 0; column < block.value_width; column += kQueryPanel<T>) {
    const T* values = as<T>(block.values) + column / kQueryPanel<T> * block.value_panel_stride;
    with_constant<kQueryVectors>(vectors(block.value_width - column), [&]<int kVectors>() {
      sum_value_panel<T, kVectors>(block, shrinkage, values, as<T>(block.state.sums) + column);
    });
  }
}

template <class T>
SHUNTER_INLINE T exp_nonpositive(T x) {
  return first_lane<T>(Math<T>::exp_nonpositive(splat(x)));
}

// The keys and values are of type B.
template <class T, class B = T>
void attend_rows(const AttentionBlock& block) {
  const AttentionState& state = block.state;
  const Index keys = block.key_count, score_stride = (keys + kLanes<T> - 1) / kLanes<T> * kLanes<T>;
  Product product{};
  product.a = block.queries;
  product.a_stride = product.depth = block.width;
  product.b = block.keys;
  product.b_stride = block.key_stride;
  product.c = block.scores;
  product.c_stride = score_stride;
  product.c_column_stride = 1;
  product.rows = block.query_count;
  product.columns = keys;
  product.upcoming = block.values;  // A cache comes from memory, which would otherwise idle during each product.
  multiply_dots<T, B>(product);

  for (Index query = 0; query < block.query_count; ++query) {
    T* scores = as<T>(block.scores) + query * score_stride;
    for (Index key = 0; block.bias && key < keys; key += kLanes<T>) {
      store(scores + key, biased<T>(load(scores + key), load(as<T>(block.bias) + query * block.bias_stride + key)));
    }
    for (Index key = keys - 1; key >= 0 && key > block.diagonal + query; --key) scores[key] = -kInfinity<T>;
    T &largest = as<T>(state.largest)[query], &total = as<T>(state.totals)[query];
    const T before = largest;
    largest = larger(fold_lanes<T>(largest_by_lane(scores, keys), larger), before);
    if (largest != before) {
      const T factor = exp_nonpositive(before - largest);
      total *= factor;
      scale(as<T>(state.sums) + query * state.sum_stride, state.sum_stride, factor);
    }
    total += fold_lanes<T>(sum_exps_by_lane<T, true>(scores, scores, keys, largest, scores), plus);
  }

  product.a = block.scores;
  product.a_stride = score_stride;
  product.depth = keys;
  product.b = block.values;
  product.b_stride = block.value_stride;
  product.panel_stride = block.value_panel_stride;
  product.c = state.sums;
  product.c_stride = product.columns = state.sum_stride;
  product.accumulate = true;
  product.upcoming = block.keys + keys * block.key_stride * sizeof(B);
  product.upcoming_bytes = keys * block.key_stride * sizeof(B);
  multiply_tiles<T, B>(product);
}

template <class T>
void scale_rows(void* out, Matrix q, Index rows, Index width, double factor) {
  for (Index row = 0; row < rows; ++row) {
    map_vectors(static_cast<T*>(out) + row * width, element<T>(q, row, 0), width,
                [by = static_cast<T>(factor)](Vector<T> value) { return value * by; });
  }
}

// Lanes beyond the last query repeat it.
template <class T>
void scale_into_panel(void* panel, Matrix q, Index rows, Index width, double factor) {
  constexpr int kSide = kLanes<T>;
  for (Index row = 0; row < rows; row += kSide) {
    const T* from[kSide];
    for (int i = 0; i < kSide; ++i) from[i] = element<T>(q, smaller(row + i, rows - 1), 0);
    T* to = static_cast<T*>(panel) + row;
    Index column = 0;
    for (; column + kSide <= width; column += kSide) {
      Vector<T> square[kSide];
      SHUNTER_UNROLL
      for (int i = 0; i < kSide; ++i) square[i] = load(from[i] + column) * static_cast<T>(factor);
      transpose<T>(square);
      SHUNTER_UNROLL
      for (int i = 0; i < kSide; ++i) store(to + (column + i) * kQueryPanel<T>, square[i]);
    }
    for (; column < width; ++column) {
      for (int i = 0; i < kSide; ++i) to[column * kQueryPanel<T> + i] = from[i][column] * static_cast<T>(factor);
    }
  }
}

template <class T>
KeyRange make_bias(void* bias_block, Index bias_stride, Matrix mask, bool is_boolean, Index rows, Index keys) {
  IntegerLike<T> seen[kMostKeysInBlock], changed[kMostKeysInBlock];
  for (Index key = 0; key < keys; ++key) seen[key] = changed[key] = 0;
  for (Index row = 0; row < rows; ++row) {
    T* bias = static_cast<T*>(bias_block) + row * bias_stride;
    const auto fill = [&](auto term_at) __attribute__((always_inline)) {
      SHUNTER_INDEPENDENT
      for (Index key = 0; key < keys; ++key) {
        const T term = bias[key] = term_at(key);
        seen[key] |= term != -kInfinity<T>;
        changed[key] |= term != 0;
      }
    };
    if (is_boolean) {
      fill([from = element<std::uint8_t>(mask, row, 0)](Index key) { return from[key] ? T{} : -kInfinity<T>; });
    } else {
      fill([from = element<T>(mask, row, 0)](Index key) { return from[key]; });
    }
  }
  Index first = 0, last = keys;
  while (first < last && !seen[last - 1]) --last;
  while (first < last && !seen[first]) ++first;
  IntegerLike<T> any_changed = 0;
  for (Index key = first; key < last; ++key) any_changed |= changed[key];
  return {first, last, !any_changed};
}

// The largest score starts finite, so that taking it from a score of -inf gives a weight of 0, not NaN.
template <class T>
void begin_attention(const AttentionState& state, Index rows) {
  constexpr T kLowest = std::numeric_limits<T>::lowest();
  for (Index row = 0; row < rows; row += kLanes<T>) {
    store(as<T>(state.largest) + row, splat(kLowest));
    store(as<T>(state.totals) + row, Vector<T>{});
  }
  __builtin_memset(state.sums, 0, rows * state.sum_stride * sizeof(T));
}

template <class T>
void merge_attention(const AttentionState& into, const AttentionState& other, Index rows) {
  for (Index row = 0; row < rows; ++row) {
    const T ours = as<T>(into.largest)[row], theirs = as<T>(other.largest)[row], largest = larger(ours, theirs);
    const T our_factor = exp_nonpositive(ours - largest), their_factor = exp_nonpositive(theirs - largest);
    as<T>(into.largest)[row] = largest;
    as<T>(into.totals)[row] = as<T>(into.totals)[row] * our_factor + as<T>(other.totals)[row] * their_factor;
    for (Index i = row * into.sum_stride; i < (row + 1) * into.sum_stride; i += kLanes<T>) {
      store(as<T>(into.sums) + i, load(as<T>(into.sums) + i) * our_factor + load(as<T>(other.sums) + i) * their_factor);
    }
  }
}

template <class T>
void finish_attention(void* out, Index out_stride, const AttentionState& state, Index rows, Index value_width) {
  T* factors = as<T>(state.totals);
  const T* sums = as<T>(state.sums);
  const Index sum_stride = state.sum_stride;
  map_vectors(factors, factors, rows, [](Vector<T> total) { return total == T{} ? total : T{1} / total; });
  for (Index row = 0; row < rows; ++row) {
    map_vectors(static_cast<T*>(out) + row * out_stride, sums + row * sum_stride, value_width,
                [factor = factors[row]](Vector<T> sum) { return sum * factor; });
  }
}

// x - x is 0 if x is finite, and NaN if not.
template <class T>
bool has_non_finite(const T* x, Index count) {
  IntegerLike<T> found = 0;
  for (Index i = 0; i < count; ++i) found |= x[i] - x[i] != 0;
  return found;
}

template <class T>
bool zero_non_finite(void* block, Index count) {
  T* x = static_cast<T*>(block);
  if (!has_non_finite(x, count)) return false;
  map_vectors(x, x, count, [](Vector<T> value) { return value - value == T{} ? value : Vector<T>{}; });
  return true;
}

template <class T>
void add_non_finite(const AttentionBlock& block) {
  for (Index key = 0; key < block.key_count; ++key) {
    const T* value = as<T>(block.values) + key * block.value_stride;
    if (!has_non_finite(value, block.value_width)) continue;
    for (Index query = 0; query < block.query_count; ++query) {
      if (key > block.diagonal + query) continue;
      if (block.bias && as<T>(block.bias)[query * block.bias_stride + key] == -kInfinity<T>) continue;
      T* sums = as<T>(block.state.sums) + query * block.state.sum_stride;
      for (Index i = 0; i < block.value_width; ++i) sums[i] += value[i] - value[i] == 0 ? T{} : value[i];
    }
  }
}

template <class T>
constexpr AttentionKernels attention_kernels() {
  return {kQueryPanel<T>,     pack_panels<T, kQueryVectors>,
          scale_rows<T>,      scale_into_panel<T>,
          make_bias<T>,       begin_attention<T>,
          attend_panel<T>,    attend_rows<T>,
          merge_attention<T>, finish_attention<T>,
          zero_non_finite<T>, add_non_finite<T>};
}

}  // namespace
}  // namespace shunter
