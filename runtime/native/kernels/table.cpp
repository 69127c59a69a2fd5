// The one kernel source. CMakeLists.txt compiles it once for each instruction set.
#include "kernels/table.h"

#include "kernels/attention.h"
#include "kernels/best.h"
#include "kernels/bytes.h"
#include "kernels/copy.h"
#include "kernels/elementwise.h"
#include "kernels/fold.h"
#include "kernels/gemm.h"
#include "kernels/intervals.h"
#include "kernels/norm.h"
#include "kernels/product.h"
#include "kernels/quantized.h"
#include "kernels/scan.h"
#include "kernels/small_products.h"
#include "kernels/softmax.h"
#include "kernels/sort.h"
#include "kernels/widening.h"
#include "kernels/windows.h"

namespace shunter {
namespace {

template <class T, Fold... kFold>
constexpr void add_folds(NumericKernels& kernels) {
  ((kernels.fold_rows[kFold] = fold_rows<T, kFold>), ...);
  ((kernels.fold_columns[kFold] = fold_columns<T, kFold>), ...);
}

template <class T, Fold... kFold>
constexpr void add_scans(NumericKernels& kernels) {
  ((kernels.scan_rows[kFold] = scan_rows<T, kFold>), ...);
  ((kernels.scan_columns[kFold] = scan_columns<T, kFold>), ...);
}

template <class T>
constexpr NumericKernels numeric_kernels() {
  NumericKernels kernels{};
  if constexpr (kIsComputedNumber<T> && sizeof(T) >= 4) {
    kernels.reaching = reaching<T>;
    kernels.make_keys = make_keys<T>;
    kernels.restore_values = restore_values<T>;
    kernels.make_words = make_words<T>;
    add_folds<T, kMax, kMin>(kernels);
    add_widening_folds<T>(kernels);
    add_bests<T>(kernels);
    kernels.fold_windows[kLargestTap] = fold_windows<T, kLargestTap>;
  }
  if constexpr (kIsComputedNumber<T> && sizeof(T) >= 4 && std::is_signed_v<T>) {
    kernels.multiply_tiles = multiply_tiles<T>;
    kernels.multiply_dots = multiply_dots<T>;
    kernels.multiply_small = multiply_small<T>;
    kernels.multiply_vectors = multiply_vectors<T>;
    kernels.pack_panels = pack_panels<T>;
    add_folds<T, kSum, kSumOfSquares>(kernels);
    kernels.fold_windows[kSumOfTaps] = fold_windows<T, kSumOfTaps>;
    kernels.fold_windows[kWeightedTaps] = fold_windows<T, kWeightedTaps>;
  }
  if constexpr (kIsOneOf<T, std::int32_t, std::int64_t, double>) {
    kernels.sort = Sorter<T>::sort;
    kernels.merge = Sorter<T>::merge;
  }
  if constexpr (std::is_same_v<T, std::int64_t>) {
    add_folds<T, kProduct>(kernels);
    add_scans<T, kSum, kProduct>(kernels);
  }
  if constexpr (std::is_floating_point_v<T>) {
    kernels.fold_rows[kProduct] = product_rows<T>;
    kernels.fold_columns[kProduct] = product_columns<T>;
    add_scans<T, kSum, kProduct>(kernels);
    kernels.softmax_rows = softmax_rows<T>;
    kernels.softmax_begin = softmax_begin<T>;
    kernels.softmax_finish = softmax_finish<T>;
    kernels.normalize = normalize<T>;
    kernels.attention = attention_kernels<T>();
  }
  return kernels;
}

template <class B>
constexpr HalfKernels half_kernels() {
  if constexpr (kConvertsHalves) return {multiply_tiles<float, B>, multiply_dots<float, B>, attend_rows<float, B>};
  return {};
}

}  // namespace

#define SHUNTER_COPY(dtype, name, T) copy_matrix<IntegerLike<T>>,
#define SHUNTER_NUMERIC(dtype, name, T) numeric_kernels<T>(),

extern const KernelTable SHUNTER_TABLE;
constinit const KernelTable SHUNTER_TABLE = {
    .name = SHUNTER_NAME,
    .vector_bytes = kVectorBytes,
    .tile_rows = kTileRows,
    .tile_vectors = kTileVectors,
    .elementwise = kElementwise,
    .elementwise_count = sizeof kElementwise / sizeof kElementwise[0],
    .copy = {SHUNTER_DTYPES(SHUNTER_COPY)},
    .copy_short_rows = copy_short_rows,
    .count = count_from,
    .copy_bytes = copy_bytes,
    .stream = stream,
    .stream_fence = stream_fence,
    .mark_true = mark_true,
    .numeric = {SHUNTER_DTYPES(SHUNTER_NUMERIC)},
    .bytes = kByteKernels,
    .intervals = kIntervalKernels,
    .halves = half_kernels<Half>(),
    .quantized = {quantized_kernels<4>(), quantized_kernels<8>(), quantized_kernels<16>()},
};

}  // namespace shunter
