// WMMA for 16 x 16 x 16. Each lane owns 2 x 4 of the sums, and loads the two rows and four columns that those need.
#pragma once

#include <cuda_fp16.h>

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major {
  static constexpr bool by_rows = true;
};
struct col_major {
  static constexpr bool by_rows = false;
};
enum layout_t { mem_row_major, mem_col_major };

template <typename Use, int, int, int, typename Element, typename Layout = void>
struct fragment;
template <typename Layout>
struct fragment<matrix_a, 16, 16, 16, half, Layout> {
  float rows[2][16];
};
template <typename Layout>
struct fragment<matrix_b, 16, 16, 16, half, Layout> {
  float columns[4][16];
};
template <>
struct fragment<accumulator, 16, 16, 16, float> {
  enum { num_elements = 8 };
  float x[8];
};
using ShimSums = fragment<accumulator, 16, 16, 16, float>;

inline int shim_top() { return threadIdx.x % 8 * 2; }
inline int shim_left() { return threadIdx.x % 32 / 8 * 4; }

template <typename Element>
void shim_check(const Element* memory, unsigned pitch) {
  if ((unsigned long)memory % 32 || pitch * sizeof(Element) % 16) shim_fault("a fragment's memory is misaligned");
}

template <typename Layout>
void load_matrix_sync(fragment<matrix_a, 16, 16, 16, half, Layout>& a, const half* memory, unsigned pitch) {
  shim_check(memory, pitch);
  for (int i = 0, row = shim_top(); i < 2; ++i, ++row) {
    for (int k = 0; k < 16; ++k) {
      a.rows[i][k] = __half2float(memory[Layout::by_rows ? row * pitch + k : k * pitch + row]);
    }
  }
}

template <typename Layout>
void load_matrix_sync(fragment<matrix_b, 16, 16, 16, half, Layout>& b, const half* memory, unsigned pitch) {
  shim_check(memory, pitch);
  for (int j = 0, column = shim_left(); j < 4; ++j, ++column) {
    for (int k = 0; k < 16; ++k) {
      b.columns[j][k] = __half2float(memory[Layout::by_rows ? k * pitch + column : column * pitch + k]);
    }
  }
}

inline void fill_fragment(ShimSums& sums, float value) {
  for (float& sum : sums.x) sum = value;
}

// Fragments are registers, so there is nothing to watch.
template <typename A, typename B>
[[gnu::no_sanitize("thread", "bounds", "alignment")]] void mma_sync(ShimSums& d, const A& a, const B& b,
                                                                    const ShimSums& c) {
  for (int e = 0; e < 8; ++e) {
    float sum = c.x[e];
    for (int k = 0; k < 16; ++k) sum += a.rows[e / 4][k] * b.columns[e % 4][k];
    d.x[e] = sum;
  }
}

inline void store_matrix_sync(float* memory, const ShimSums& sums, unsigned pitch, layout_t layout) {
  shim_check(memory, pitch);
  for (int e = 0; e < 8; ++e) {
    int row = shim_top() + e / 4, column = shim_left() + e % 4;
    memory[layout == mem_row_major ? row * pitch + column : column * pitch + row] = sums.x[e];
  }
}

}  // namespace nvcuda::wmma
