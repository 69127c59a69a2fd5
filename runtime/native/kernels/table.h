// What one instruction set offers: single-threaded leaf kernels behind function pointers.
// This header is compiled with every set's flags, so it holds data and no inline functions.
#pragma once

#include <cstdint>

namespace shunter {

using Index = std::int64_t;

using Bool = char8_t;  // a byte that is true unless it is 0, and a type other than uint8's
struct Half {
  std::uint16_t bits;
};

// In the order of shunter._dtypes.TRAITS.
#define SHUNTER_DTYPES(X)             \
  X(kBool, "bool", Bool)              \
  X(kInt8, "int8", std::int8_t)       \
  X(kInt32, "int32", std::int32_t)    \
  X(kInt64, "int64", std::int64_t)    \
  X(kFloat16, "float16", Half)        \
  X(kFloat32, "float32", float)       \
  X(kFloat64, "float64", double)      \
  X(kUint8, "uint8", std::uint8_t)    \
  X(kInt16, "int16", std::int16_t)    \
  X(kUint16, "uint16", std::uint16_t) \
  X(kUint32, "uint32", std::uint32_t) \
  X(kUint64, "uint64", std::uint64_t)

#define SHUNTER_ENTRY(dtype, name, T) dtype,
enum DType : int { SHUNTER_DTYPES(SHUNTER_ENTRY) kDTypeCount };
#undef SHUNTER_ENTRY
#define SHUNTER_ENTRY(dtype, name, T) sizeof(T),
constexpr Index kItemSize[kDTypeCount] = {SHUNTER_DTYPES(SHUNTER_ENTRY)};
#undef SHUNTER_ENTRY
// An array of this dtype or a later one is widened, unless its dtype is asked for by name.
constexpr DType kFirstWidened = kUint8;

// In the order of shunter._ops.folds.Fold. `combine` is the elementwise kernel that joins two values.
enum Fold : int { kSum, kSumOfSquares, kMax, kMin, kProduct, kFoldCount };
constexpr struct {
  const char *name, *combine;
} kFolds[kFoldCount] = {
    {"sum", "add"}, {"sum_of_squares", "add"}, {"max", "maximum"}, {"min", "minimum"}, {"product", "multiply"}};

// Strides are in bytes.
struct Matrix {
  char* data;
  Index row_stride, column_stride;
};

// c = a @ b, or c += a @ b. Strides are in elements, and a's rows are contiguous.
struct Product {
  const void* a;
  Index a_stride;
  const void* b;
  Index b_stride;      // tiles: from one k to the next; dots: from one column to the next
  Index panel_stride;  // tiles only: from one panel of columns to the next
  void* c;
  Index c_stride;
  Index c_column_stride;  // dots only; tiles write contiguous rows
  Index rows, columns, depth;
  bool accumulate;
  // What will be multiplied next, which is fetched evenly meanwhile. Dots take it to lie as b does.
  const char* upcoming = nullptr;
  Index upcoming_bytes = 0;
  const Index* chosen = nullptr;  // dots only: null, or which columns of b and c to take, `columns` of them
  // float32 tiles only: what is done to the sums as they are stored, in this order. The residual lies as c does.
  const float *bias = nullptr, *residual = nullptr;
  bool rectifies = false;
};

// `count` products, whose operands are a step of bytes apart. b's rows are contiguous, and c is dense.
struct SmallProducts {
  Matrix a, b;
  Index a_step, b_step;
  void* c;
  Index count, rows, columns, depth;
};
constexpr int kDotChains = 4;  // the vectors of running sums in multiply_vectors

// A piece of several lines. Strides are in elements.
struct ScanBlock {
  void* out;
  const void* x;
  Index out_stride, x_stride, rows, columns;
  void* totals;  // kScanTotalBytes for each line, which carry it from one piece to the next
  bool begins;
};
constexpr Index kScanTotalBytes = 16;

// Rows of a block, and for each column its best value so far and that one's row, as an integer of the same width.
struct ColumnBests {
  void *values, *places;
  const void* x;
  Index first_row, rows, row_stride, columns;
};

struct SortedKeys {
  const void* start;
  Index count;
};

// The softmax of a piece of a row: its largest value, and the sum of exp(x - largest).
struct SoftmaxPart {
  double largest, sum;
};

// layer_norm if `centred`, else rms_norm. Strides are in elements; the weight and the bias may be null.
struct NormRows {
  void* out;
  const void *x, *weight, *bias;
  Index out_stride, x_stride, rows, length;
  double eps;
  bool centred;
};

// Online softmax: for each query, its largest score so far, the total of exp(score - largest), and the sum of the
// values times those terms. There is room for whole vectors in each.
struct AttentionState {
  char *largest, *totals, *sums;
  Index sum_stride;  // in elements
};

// At most a panel's width of queries against a block of keys. Strides are in elements.
struct AttentionBlock {
  const char* queries;  // times the scale, and as a packed panel or as dense rows
  const char* keys;
  Index key_stride;
  const char* values;  // in panels, as a Product's b is
  Index value_stride, value_panel_stride;
  const char* bias;   // null, or rows to add to the scores, in which -inf hides a key
  Index bias_stride;  // 0 if all queries share a row
  Index diagonal;     // query i sees no key after diagonal + i
  Index query_count, key_count, width, value_width;
  char* scores;  // scratch
  AttentionState state;
};

// The keys from the first that any query sees to the last, and whether the bias is 0 all through them.
struct KeyRange {
  Index first, last;
  bool unbiased;
};

constexpr Index kMostKeysInBlock = 256;

struct AttentionKernels {
  Index panel_width;  // of attend_panel's queries and values; attend_rows takes matmul's panels
  void (*pack_values)(void* panels, Matrix v, Index keys, Index width);
  void (*scale_rows)(void* out, Matrix q, Index rows, Index width, double factor);
  void (*scale_into_panel)(void* panel, Matrix q, Index rows, Index width, double factor);
  KeyRange (*make_bias)(void* bias, Index bias_stride, Matrix mask, bool is_boolean, Index rows, Index keys);
  void (*begin)(const AttentionState&, Index rows);
  void (*attend_panel)(const AttentionBlock&);
  void (*attend_rows)(const AttentionBlock&);
  void (*merge)(const AttentionState& into, const AttentionState& other, Index rows);
  void (*finish)(void* out, Index out_stride, const AttentionState&, Index rows, Index value_width);
  // For values that are not finite, which a weight of 0 does not hide.
  bool (*zero_non_finite)(void* x, Index count);  // whether there were any
  void (*add_non_finite)(const AttentionBlock&);  // to the queries that see them; the values are rows
};

// One place in a window: its channels in the first window of a run, and their weights.
struct Tap {
  const char *values, *weights;
};

// Windows that are `stride` bytes apart. Each gives one dense row of channels.
struct WindowRun {
  void* out;
  const Tap* taps;
  Index tap_count, windows, stride, channels;
};

enum WindowFold : int { kSumOfTaps, kLargestTap, kWeightedTaps, kWindowFoldCount };

// Works on contiguous blocks; `out` may be one of the inputs. False means an input was outside the op's domain.
using BlockKernel = bool (*)(void* out, const void* const* inputs, Index count);
// A product of floats is given as mantissas and, kMostProducts elements later, integer exponents of the same width.
using FoldKernel = void (*)(void* out, const void* x, Index rows, Index row_stride, Index columns);
constexpr Index kMostProducts = 1024;
using ScanKernel = void (*)(const ScanBlock&);

struct ElementwiseKernel {
  const char* name;
  BlockKernel by_dtype[kDTypeCount];        // by the dtype of the last input; null where the planner casts first
  BlockKernel streaming[kDTypeCount] = {};  // null, or the same with stores that bypass the caches
  // Null, or the same where the first input is one number for the whole block; and where all the others are.
  BlockKernel number_first[kDTypeCount] = {}, numbers_after[kDTypeCount] = {};
  bool is_slow = false;  // a function of one float, beside which memory has time to deliver
};

// For int32, int64, float32 and float64. uint64 has only what compares, since it adds and multiplies as int64 does.
struct NumericKernels {
  void (*multiply_tiles)(const Product&);
  void (*multiply_dots)(const Product&);
  void (*multiply_small)(const SmallProducts&);
  void (*multiply_vectors)(const SmallProducts&);
  void (*pack_panels)(void* panels, Matrix b, Index depth, Index columns);
  FoldKernel fold_rows[kFoldCount];     // one result for each row
  FoldKernel fold_columns[kFoldCount];  // one result for each column
  // Null, or fold_rows on values of a narrower dtype, which are converted in registers.
  FoldKernel fold_rows_of[kDTypeCount][kFoldCount];
  // For argmin and then argmax: the place of the first best value, or of the first NaN.
  Index (*best_in_row[2])(const void* x, Index length);
  void (*best_in_columns[2])(const ColumnBests&);
  void (*fold_windows[kWindowFoldCount])(const WindowRun&);
  // A bit for each of at most 64 values: whether it does not fall short of the bar. A NaN does not.
  std::uint64_t (*reaching)(const void* x, Index count, const void* bar, bool from_below);
  ScanKernel scan_rows[kFoldCount], scan_columns[kFoldCount];  // sums and products, but not of int32

  // Between values and what keys.h sorts them by. make_keys says whether it met a -0 or a NaN that its key cannot
  // restore.
  bool (*make_keys)(void* keys, const void* x, Index count, bool descending);
  void (*restore_values)(void* keys, Index count, bool descending);
  void (*make_words)(Index* words, const void* x, Index first, Index last, bool descending, Index index_mask);
  // Signed integers and float64. `sort` overwrites both buffers, and `merge` gives the first `count` keys of both
  // lists.
  void (*sort)(void* keys, void* spare, Index count, bool into_spare);
  void (*merge)(void* out, Index count, SortedKeys a, SortedKeys b);

  // Floats only. A long row is done in parts: each is begun, the parts are merged, and each is finished.
  void (*softmax_rows)(void* out, const void* x, Index rows, Index row_stride, Index length, bool logarithm);
  SoftmaxPart (*softmax_begin)(void* out, const void* x, Index length, bool logarithm);
  void (*softmax_finish)(void* out, const void* x, Index length, SoftmaxPart part, SoftmaxPart row, bool logarithm);
  void (*normalize)(const NormRows&);
  AttentionKernels attention;
};

// Products of sketched values neither overflow nor underflow, since no unit is under this one's inverse.
constexpr float kLargestSketched = 0x1p50f;

// int8 panels, summed in int32. To the tiles, an element and a step are several terms of k.
struct ByteTiles {
  void (*multiply_tiles)(const Product&);
  void (*stage_rows)(Matrix to, Matrix a, Index rows, Index depth);  // a row takes one element more than its steps
  void (*pack_panels)(void* panels, Matrix b, Index depth, Index columns);
};

// A faster way than pairs, where b's values are mostly small; see byte_runs.h.
struct RunTiles {
  bool (*rewrite)(void* runs, const void* pairs, Index pair_steps, Index columns);  // false if they are too large
  ByteTiles tiles;
};
// What rewriting takes at most: so much for each 16 terms of a panel, and twice that besides.
constexpr Index kRunBytes = 512;

struct ByteKernels {
  ByteTiles pairs;   // a is staged as int16
  ByteTiles quads;   // null, or for a processor with VNNI or Arm's dot products, which the caller checks
  RunTiles runs[2];  // null, or from the fastest to the one that takes the largest values
  Index quad_bias;   // what their panels add to each term
  float (*sketch_column)(std::int8_t* out, const float* x, Index length, float most_units);
  float (*sketch_row)(std::int16_t* out, const float* x, Index length, float most_units);
};

// The two ends of each of a block's values: floats, or Bools for a condition.
struct Intervals {
  char *low, *high;
};
using IntervalKernel = void (*)(Intervals out, const Intervals* inputs, Index count);

struct IntervalKernels {
  void (*of_products)(Intervals out, const std::int32_t* dots, const float* units, float query_unit, float margin,
                      Index count);
  IntervalKernel times_number, over_number, add, subtract, multiply, divide, abs, widen, widen_power;
  IntervalKernel greater, greater_equal, is_number, is_nan, where;
};

// float32 against float16, which is converted in registers. They are null where that would be slow.
struct HalfKernels {
  void (*multiply_tiles)(const Product&);
  void (*multiply_dots)(const Product&);
  void (*attend_rows)(const AttentionBlock&);
};

// A quantized matrix is panels of this many rows, which are whole blocks of this many terms.
constexpr Index kQuantizedPanel = 16, kQuantizedBlock = 32, kFewQuantizedRows = 4;

// c = x @ weights.T, where the weights begin at a panel.
struct QuantizedProduct {
  const char* x;   // floats, or what round_row made of them
  Index x_stride;  // in bytes
  const std::int32_t* values;
  Index value_stride;  // from one panel to the next, in words
  const char* scales;
  Index scale_stride;  // likewise, in bytes
  bool has_half_scales, has_zeros;
  float* c;
  Index c_stride, rows, columns, depth, group;
};

// For groups that are whole blocks, and have no zero points of their own.
struct RoundedKernels {
  Index block_bytes;
  bool (*round_row)(void* out, const float* x, Index blocks);
  void (*multiply)(const QuantizedProduct&);
};

struct QuantizedKernels {
  void (*multiply_few_rows)(const QuantizedProduct&);
  void (*expand)(float* panels, const QuantizedProduct&, Index first, Index depth);
  RoundedKernels by_pairs, by_dots;  // Either may be null. The second needs what ByteKernels::quads does.
};

struct KernelTable {
  const char* name;
  Index vector_bytes;  // 0 for scalar code
  Index tile_rows, tile_vectors;
  const ElementwiseKernel* elementwise;  // an opcode indexes this; opcode d casts to DType d
  Index elementwise_count;
  void (*copy[kDTypeCount])(Matrix to, Matrix from, Index rows, Index columns);
  void (*copy_short_rows)(Matrix to, Matrix from, Index rows, Index bytes);
  void (*count)(Index* out, Index first, Index step, Index count);
  void (*copy_bytes)(void* to, const void* from, Index bytes);
  void (*stream)(void* to, const void* from, Index bytes);  // a copy that bypasses the caches
  void (*stream_fence)();
  Index (*mark_true)(std::uint64_t* bits, const char* bools, Index count);  // a bit for each; gives how many are set
  NumericKernels numeric[kDTypeCount];
  ByteKernels bytes;
  IntervalKernels intervals;
  HalfKernels halves;
  QuantizedKernels quantized[3];  // of 4, 8 and 16 bits
};

// The sets in this build, narrowest first, ending in null. The caller checks that the CPU can run one.
extern const KernelTable* const kKernelTables[];

}  // namespace shunter
