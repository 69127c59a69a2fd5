// The one kernel source. CMakeLists.txt compiles it once for each instruction set.
#include "kernels/table.h"

#include "kernels/attention.h"
#include "kernels/bytes.h"
#include "kernels/copy.h"
#include "kernels/elementwise.h"
#include "kernels/fold.h"
#include "kernels/gemm.h"
#include "kernels/norm.h"
#include "kernels/softmax.h"

namespace shunter {
namespace {

template <class T>
constexpr NumericKernels numeric_kernels() {
  NumericKernels kernels{};
  kernels.multiply_tiles = multiply_tiles<T>;
  kernels.multiply_dots = multiply_dots<T>;
  kernels.reaching = reaching<T>;
  kernels.pack_panels = pack_panels<T>;
  [&]<Fold... kFold>() {
    ((kernels.fold_rows[kFold] = fold_rows<T, kFold>), ...);
    ((kernels.fold_columns[kFold] = fold_columns<T, kFold>), ...);
  }
  .template operator()<kSum, kSumOfSquares, kMax, kMin>();
  if constexpr (std::is_floating_point_v<T>) {
    kernels.softmax_rows = softmax_rows<T>;
    kernels.softmax_begin = softmax_begin<T>;
    kernels.softmax_finish = softmax_finish<T>;
    kernels.normalize = normalize<T>;
    kernels.attention = attention_kernels<T>();
  }
  return kernels;
}

}  // namespace

extern const KernelTable SHUNTER_TABLE;
constinit const KernelTable SHUNTER_TABLE = {
    .name = SHUNTER_NAME,
    .vector_bytes = kVectorBytes,
    .tile_rows = kTileRows,
    .tile_vectors = kTileVectors,
    .elementwise = kElementwise,
    .elementwise_count = sizeof kElementwise / sizeof kElementwise[0],
    .copy = {copy_matrix<std::int8_t>, copy_matrix<std::int8_t>, copy_matrix<std::int32_t>, copy_matrix<std::int64_t>,
             copy_matrix<std::int16_t>, copy_matrix<std::int32_t>, copy_matrix<std::int64_t>},
    .stream = stream,
    .stream_fence = stream_fence,
    .numeric = {{},
                {},
                numeric_kernels<std::int32_t>(),
                numeric_kernels<std::int64_t>(),
                {},
                numeric_kernels<float>(),
                numeric_kernels<double>()},
    .bytes = kByteKernels,
};

}  // namespace shunter
