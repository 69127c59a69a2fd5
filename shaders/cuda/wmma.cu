// float16 matmul on tensor cores, with float32 sums. Eight warps, four down and two across, each make 32 x 64 of a
// tile. Operands reach shared memory lying as they do in global memory, with zeros past their edges.
// The compiler puts mma.h before everything, since the common macros would rename things in it.
include product.h;
include panel.h;

constant TILE_M = 128;
constant TILE_N = 128;

namespace wmma = nvcuda::wmma;
typedef Panel<u16, TILE_M> Operand;
typedef wmma::fragment<wmma::accumulator, 16, 16, 16, float> Sums;

constexpr int DOWN = 2, ACROSS = 4;  // fragments of a warp
constexpr int STEPS = 2;             // of 16 along k, from one barrier to the next
constexpr int K_PITCH = 16 + 8, LINE_PITCH = TILE_M + 8, SLICE = TILE_M * K_PITCH;
static_assert(GROUP == 256 && TILE_M == 128 && TILE_N == 128 && Operand::STEP == 16, "no such tiling");

shared __align__(32) u16 slices[2 * STEPS * 2 * SLICE];

// How one step of an operand lies in its slice.
struct AlongK {
  typedef wmma::row_major OfA;
  typedef wmma::col_major OfB;
  enum { PITCH = K_PITCH, LINE_STRIDE = K_PITCH, K_STRIDE = 1 };
};
struct AlongLines {
  typedef wmma::col_major OfA;
  typedef wmma::row_major OfB;
  enum { PITCH = LINE_PITCH, LINE_STRIDE = 1, K_STRIDE = LINE_PITCH };
};

template <typename Order>
FN u16* place(u16* slices, int side, int step, int operand, int line, int k) {
  return slices + ((side * STEPS + step) * 2 + operand) * SLICE + line * Order::LINE_STRIDE + k * Order::K_STRIDE;
}

template <typename A, typename B>
FN void multiply(Operand& a, Operand& b, int depth, u16* slices, int y, int x, Sums (&totals)[DOWN * ACROSS]) {
  Sums sums[DOWN * ACROSS];
  UNROLL for (int i = 0; i < DOWN * ACROSS; ++i) wmma::fill_fragment(sums[i], ZERO);
  // The first round only fetches.
  for (int next = 0, side = 0; next < depth + 16 * STEPS; next += 16 * STEPS, side ^= 1) {
    uint4 a_next[STEPS], b_next[STEPS];
    UNROLL for (int step = 0; step < STEPS; ++step) {
      a_next[step] = a.fetch(depth - next - 16 * step);
      b_next[step] = b.fetch(depth - next - 16 * step);
    }
    if (next > 0) {
      UNROLL for (int step = 0; step < STEPS; ++step) {
        wmma::fragment<wmma::matrix_a, 16, 16, 16, half, typename A::OfA> from_a[DOWN];
        UNROLL for (int i = 0; i < DOWN; ++i) {
          wmma::load_matrix_sync(from_a[i], (const half*)place<A>(slices, side, step, 0, y + 16 * i, 0), A::PITCH);
        }
        UNROLL for (int j = 0; j < ACROSS; ++j) {
          wmma::fragment<wmma::matrix_b, 16, 16, 16, half, typename B::OfB> from_b;
          wmma::load_matrix_sync(from_b, (const half*)place<B>(slices, side, step, 1, x + 16 * j, 0), B::PITCH);
          UNROLL for (int i = 0; i < DOWN; ++i) {
            wmma::mma_sync(sums[i * ACROSS + j], from_a[i], from_b, sums[i * ACROSS + j]);
          }
        }
      }
    }
    // Tensor cores round their sums towards zero, so these are kept short.
    if (next % LONGEST_SUM == 0 || next >= depth) {
      UNROLL for (int i = 0; i < DOWN * ACROSS; ++i) {
        UNROLL for (int e = 0; e < Sums::num_elements; ++e) totals[i].x[e] += sums[i].x[e];
        wmma::fill_fragment(sums[i], ZERO);
      }
    }
    UNROLL for (int step = 0; step < STEPS; ++step) {
      *(uint4*)place<A>(slices, side ^ 1, step, 0, a.line, a.k) = a_next[step];
      *(uint4*)place<B>(slices, side ^ 1, step, 1, b.line, b.k) = b_next[step];
    }
    BARRIER();
  }
}

KERNEL {
  Tile tile(M, N, TILE_M, TILE_N);
  Operand a(&AT(b0, u16, A_AT(tile.batch, tile.top, 0)), M - tile.top, STRIDE(0, 1), STRIDE(0, 3));
  Operand b(&AT(b1, u16, B_AT(tile.batch, 0, tile.left)), N - tile.left, STRIDE(1, 2), STRIDE(1, 3));
  int warp = THREAD_ID / 32, lane = THREAD_ID % 32, y = warp / 2 * 16 * DOWN, x = warp % 2 * 16 * ACROSS;

  Sums totals[DOWN * ACROSS];
  UNROLL for (int i = 0; i < DOWN * ACROSS; ++i) wmma::fill_fragment(totals[i], ZERO);
  if (a.along_k && b.along_k) multiply<AlongK, AlongK>(a, b, DEPTH, slices, y, x, totals);
  else if (a.along_k) multiply<AlongK, AlongLines>(a, b, DEPTH, slices, y, x, totals);
  else if (b.along_k) multiply<AlongLines, AlongK>(a, b, DEPTH, slices, y, x, totals);
  else multiply<AlongLines, AlongLines>(a, b, DEPTH, slices, y, x, totals);

  // Which lane holds which sum is not specified, so they go out through shared memory.
  float* square = (float*)slices + warp * 256;
  UNROLL for (int i = 0; i < DOWN * ACROSS; ++i) {
    wmma::store_matrix_sync(square, totals[i], 16, wmma::mem_row_major);
    __syncwarp();
    for (int e = lane; e < 256; e += 32) {
      int row = tile.top + y + i / ACROSS * 16 + e / 16, column = tile.left + x + i % ACROSS * 16 + e % 16;
      if (row < M && column < N) {
        int at = C_AT(tile.batch, row, column);
        OUT(at) = square[e] + (ACCUMULATE ? OUT(at) : ZERO);
      }
    }
    __syncwarp();
  }
}
