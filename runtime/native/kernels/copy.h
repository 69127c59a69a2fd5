// Copies between strided matrices, and past the caches.
#pragma once

#include "kernels/simd.h"

namespace shunter {
namespace {

template <class T>
SHUNTER_INLINE T* element(Matrix matrix, Index row, Index column) {
  return reinterpret_cast<T*>(matrix.data + row * matrix.row_stride + column * matrix.column_stride);
}

SHUNTER_INLINE Matrix corner(Matrix matrix, Index row, Index column) {
  return {element<char>(matrix, row, column), matrix.row_stride, matrix.column_stride};
}

SHUNTER_INLINE Matrix flipped(Matrix matrix) { return {matrix.data, matrix.column_stride, matrix.row_stride}; }

// The C library copies long rows with an instruction that is eight times slower on AMD if they are aligned differently.
void copy_bytes(void* to_row, const void* from_row, Index bytes) {
  constexpr Index kStep = kLanes<char>;
  if (!kVectorBytes || bytes < 16 * kStep) return void(__builtin_memcpy(to_row, from_row, bytes));
  char* to = static_cast<char*>(to_row);
  const char* from = static_cast<const char*>(from_row);
  store(to, load(from));
  Index done = kStep - reinterpret_cast<std::uintptr_t>(to) % kStep;
  for (; done + 2 * kStep <= bytes; done += 2 * kStep) {
    const Vector<char> first = load(from + done), second = load(from + done + kStep);
    store(to + done, first), store(to + done + kStep, second);
  }
  for (Index back = 2 * kStep; back > 0; back -= kStep) store(to + bytes - back, load(from + bytes - back));
}

void count_from(Index* out, Index first, Index step, Index count) {
  SHUNTER_UNROLL_VECTORS
  for (Index i = 0; i < count; ++i, first += step) out[i] = first;
}

// With a step that they know, compilers load whole vectors and shuffle them.
template <class T, int kStep>
void copy_every(T* __restrict out, const T* __restrict x, Index count) {
  SHUNTER_UNROLL_VECTORS
  for (Index i = 0; i < count; ++i) out[i] = x[i * kStep];
}

template <class T>
void copy_by_rows(Matrix to, Matrix from, Index rows, Index columns) {
  constexpr Index kItem = sizeof(T);
  if (columns < 8 && rows > columns) return copy_by_rows<T>(flipped(to), flipped(from), columns, rows);
  const bool is_contiguous = to.column_stride == kItem;
  for (Index row = 0; row < rows; ++row) {
    T *out = element<T>(to, row, 0), *x = element<T>(from, row, 0);
    if (is_contiguous && from.column_stride == kItem) {
      copy_bytes(out, x, columns * kItem);
    } else if (is_contiguous && from.column_stride == 0) {
      const T value = *x;
      SHUNTER_UNROLL_VECTORS
      for (Index column = 0; column < columns; ++column) out[column] = value;
    } else if (is_contiguous && from.column_stride == -kItem) {
      copy_every<T, -1>(out, x, columns);
    } else if (is_contiguous && from.column_stride == 2 * kItem) {
      copy_every<T, 2>(out, x, columns);
    } else {
      for (Index column = 0; column < columns; ++column) {
        *element<T>(to, row, column) = *element<T>(from, row, column);
      }
    }
  }
}

// `to` has contiguous rows and `from` contiguous columns.
template <class T>
void copy_transposing(Matrix to, Matrix from, Index rows, Index columns) {
  constexpr int kSide = kLanes<T>;
  const Index whole_rows = rows / kSide * kSide, whole_columns = columns / kSide * kSide;
  for (Index column = 0; column < whole_columns; column += kSide) {
    for (Index row = 0; row < whole_rows; row += kSide) {
      Vector<T> square[kSide];
      SHUNTER_UNROLL
      for (int i = 0; i < kSide; ++i) square[i] = load(element<T>(from, row, column + i));
      transpose<T>(square);
      SHUNTER_UNROLL
      for (int i = 0; i < kSide; ++i) store(element<T>(to, row + i, column), square[i]);
    }
  }
  if (whole_columns < columns) {
    copy_by_rows<T>(corner(to, 0, whole_columns), corner(from, 0, whole_columns), rows, columns - whole_columns);
  }
  if (whole_rows < rows) {
    copy_by_rows<T>(corner(to, whole_rows, 0), corner(from, whole_rows, 0), rows - whole_rows, whole_columns);
  }
}

// Between dense rows of a few channels and a plane for each channel, as with pixels and points.
template <class T, int kChannels, bool kToPlanes>
void copy_channels(T* rows, Matrix planes, Index count) {
  T* plane[kChannels];
  for (int c = 0; c < kChannels; ++c) plane[c] = element<T>(planes, 0, c);
  SHUNTER_INDEPENDENT
  for (Index i = 0; i < count; ++i) {
    SHUNTER_UNROLL
    for (int c = 0; c < kChannels; ++c) {
      if constexpr (kToPlanes) plane[c][i] = rows[i * kChannels + c];
      if constexpr (!kToPlanes) rows[i * kChannels + c] = plane[c][i];
    }
  }
}

// False if the matrices are not such.
template <class T>
bool copies_as_channels(Matrix to, Matrix from, Index rows, Index columns) {
  constexpr Index kItem = sizeof(T);
  if (columns < 2 || columns > 4 || rows < 32) return false;
  const auto is_dense = [&](Matrix x) { return x.column_stride == kItem && x.row_stride == columns * kItem; };
  const bool to_planes = is_dense(from) && to.row_stride == kItem;
  if (!to_planes && !(is_dense(to) && from.row_stride == kItem)) return false;
  with_constant<3>(columns - 1, [&]<int kOthers>() {
    if (to_planes) return copy_channels<T, kOthers + 1, true>(element<T>(from, 0, 0), to, rows);
    copy_channels<T, kOthers + 1, false>(element<T>(to, 0, 0), from, rows);
  });
  return true;
}

template <class T>
void copy_matrix(Matrix to, Matrix from, Index rows, Index columns) {
  if (kVectorBytes && rows > 1 && columns > 1) {
    if (copies_as_channels<T>(to, from, rows, columns)) return;
    if (copies_as_channels<T>(flipped(to), flipped(from), columns, rows)) return;
  }
  if constexpr (sizeof(T) >= 4 && kLanes < T >> 1) {
    if (to.column_stride != sizeof(T) && from.column_stride == sizeof(T) && to.row_stride == sizeof(T)) {
      return copy_transposing<T>(flipped(to), flipped(from), columns, rows);
    }
    if (to.column_stride == sizeof(T) && from.column_stride != sizeof(T) && from.row_stride == sizeof(T)) {
      return copy_transposing<T>(to, from, rows, columns);
    }
  }
  copy_by_rows<T>(to, from, rows, columns);
}

// A normal store first reads the line that it overwrites, which wastes bandwidth on results too big to cache.
template <class T>
SHUNTER_INLINE void store_past_caches(T* aligned, Vector<T> vector) {
#if SHUNTER_VECTOR_BYTES == 64 && defined(__AVX512F__)
  _mm512_stream_si512(reinterpret_cast<__m512i*>(aligned), bit_cast<__m512i>(vector));
#elif SHUNTER_VECTOR_BYTES == 32 && defined(__AVX2__)
  _mm256_stream_si256(reinterpret_cast<__m256i*>(aligned), bit_cast<__m256i>(vector));
#elif SHUNTER_VECTOR_BYTES == 16 && defined(__SSE2__)
  _mm_stream_si128(reinterpret_cast<__m128i*>(aligned), bit_cast<__m128i>(vector));
#else
  store(aligned, vector);
#endif
}

template <class T>
SHUNTER_INLINE Index before_a_line(const T* start, Index count) {
  return smaller(count, -reinterpret_cast<std::uintptr_t>(start) % kCacheLine / sizeof(T));
}

void stream(void* to_block, const void* from_block, Index bytes) {
  char* to = static_cast<char*>(to_block);
  const char* from = static_cast<const char*>(from_block);
  Index done = kVectorBytes ? before_a_line(to, bytes) : bytes;
  if (done) __builtin_memcpy(to, from, done);
  for (; done + kLanes<char> <= bytes; done += kLanes<char>) store_past_caches(to + done, load(from + done));
  if (done < bytes) __builtin_memcpy(to + done, from + done, bytes - done);
}

void stream_fence() {
#if defined(__SSE2__)
  _mm_sfence();
#endif
}

}  // namespace
}  // namespace shunter
