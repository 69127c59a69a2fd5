// float32 matmul, in quads of four neighbouring elements. A group makes a tile of the result, each 32 of its threads a
// compact part of that, and each thread THREAD_M by THREAD_N elements in registers. While one slice of k is multiplied
// out of shared memory, the next is on its way from global memory.
//
// Each thread fetches one 4 by 4 block of a slice, so GROUP is (TILE_M + TILE_N) * TILE_K / 16, as well as
// TILE_M * TILE_N / (THREAD_M * THREAD_N). Tiles are multiples of 32, and TILE_K is at most 16.
include product.h;

constant TILE_M = 128;
constant TILE_N = 128;
constant TILE_K = 16;
constant THREAD_M = 8;
constant THREAD_N = 8;

VIEWS(vec4, _vec4)

#define LANES_DOWN 4
#define LANES_ACROSS 8
#define QUADS_DOWN (THREAD_M / 4)
#define QUADS_ACROSS (THREAD_N / 4)
#define WARPS_ACROSS (TILE_N / (LANES_ACROSS * THREAD_N))

// A slice has a line for each k: a's quads and then b's. Threads that store at different k would meet in one bank.
// Permuting each line parts them as padding would, and the largest tile still fits the 32 KiB that many devices have.
#define LINE_QUADS ((TILE_M + TILE_N) / 4)
#define SLICE_QUADS (TILE_K * LINE_QUADS)
#define SLOT(k, quad) ((k) * LINE_QUADS + ((quad) ^ ((k) / 4 * 2)))
shared vec4 slices[2 * SLICE_QUADS];

// Where a thread's block lies. It is read as four runs, which go along k if the operand does.
struct Block {
  bool of_a, along_k, aligned;
  int k, quad;  // its place in a slice
  int start, k_stride, run_stride, item_stride;
  int edge;  // how many rows of a, or columns of b, there are from its first on
};

Block block_of_thread(int batch, int top, int left) {
  Block block;
  block.of_a = THREAD_ID < TILE_M * TILE_K / 16;
  block.k_stride = block.of_a ? STRIDE(0, 3) : STRIDE(1, 3);
  block.along_k = block.k_stride == 1;
  int number = block.of_a ? THREAD_ID : THREAD_ID - TILE_M * TILE_K / 16, quads = (block.of_a ? TILE_M : TILE_N) / 4;
  int quad = block.along_k ? number / (TILE_K / 4) : number % quads;
  block.k = 4 * (block.along_k ? number % (TILE_K / 4) : number / quads);
  block.quad = block.of_a ? quad : TILE_M / 4 + quad;
  block.start = block.of_a ? A_AT(batch, top + 4 * quad, block.k) : B_AT(batch, block.k, left + 4 * quad);
  block.edge = (block.of_a ? M - top : N - left) - 4 * quad;
  int other_stride = block.of_a ? STRIDE(0, 1) : STRIDE(1, 2);
  block.run_stride = block.along_k ? other_stride : block.k_stride;
  block.item_stride = block.along_k ? 1 : other_stride;
  block.aligned = block.item_stride == 1 && ((block.start | block.run_stride) & 3) == 0 && block.edge >= 4;
  return block;
}

// Of the slice that begins at k = first. What lies past an edge is 0.
mat4 fetch(Block block, int first) {
  int at = block.start + first * block.k_stride, depth = DEPTH - first - block.k;
  mat4 runs = mat4(0.0);
  if (block.aligned && depth >= 4) {
    UNROLL for (int run = 0; run < 4; ++run) {
      int quad = (at + run * block.run_stride) >> 2;
      runs[run] = block.of_a ? AT(b0, vec4, quad) : AT(b1, vec4, quad);
    }
  } else {
    int run_count = block.along_k ? block.edge : depth, item_count = block.along_k ? depth : block.edge;
    UNROLL for (int run = 0; run < 4; ++run) {
      UNROLL for (int item = 0; item < 4; ++item) {
        int place = at + run * block.run_stride + item * block.item_stride;
        if (run < run_count && item < item_count) runs[run][item] = block.of_a ? AT(b0, f32, place) : AT(b1, f32, place);
      }
    }
  }
  return runs;
}

// Only whole quads are stored: some drivers write one element of a shared vector by rewriting all four.
void stash(Block block, mat4 runs, int slice) {
  if (block.along_k) runs = transpose(runs);
  UNROLL for (int k = 0; k < 4; ++k) slices[slice + SLOT(block.k, block.quad) + k * LINE_QUADS] = runs[k];
}

void write_quad(int batch, int row, int column, vec4 sum, bool adds) {
  if (row >= M) return;
  int at = C_AT(batch, row, column);
  if (STRIDE(3, 2) == 1 && (at & 3) == 0 && column + 4 <= N) {
    AT(b3, vec4, at >> 2) = adds ? AT(b3, vec4, at >> 2) + sum : sum;
  } else {
    UNROLL for (int item = 0; item < 4; ++item) {
      int place = at + item * STRIDE(3, 2);
      if (column + item < N) OUT(place) = adds ? OUT(place) + sum[item] : sum[item];
    }
  }
}

KERNEL {
  int tiles_across = (N + TILE_N - 1) / TILE_N, tiles_down = (M + TILE_M - 1) / TILE_M;
  int batch = GROUP_ID / tiles_across / tiles_down;
  int top = GROUP_ID / tiles_across % tiles_down * TILE_M, left = GROUP_ID % tiles_across * TILE_N;
  int warp = THREAD_ID / 32, lane = THREAD_ID % 32;
  int y = warp / WARPS_ACROSS * LANES_DOWN * QUADS_DOWN + lane / LANES_ACROSS;
  int x = warp % WARPS_ACROSS * LANES_ACROSS * QUADS_ACROSS + lane % LANES_ACROSS;

  Block block = block_of_thread(batch, top, left);
  mat4 fetched = fetch(block, 0);
  int slice = 0;
  for (int begin = 0; begin < DEPTH; begin += LONGEST_SUM) {
    vec4 sums[THREAD_M * QUADS_ACROSS];
    UNROLL for (int i = 0; i < THREAD_M * QUADS_ACROSS; ++i) sums[i] = vec4(0.0);
    for (int first = begin; first < min(DEPTH, begin + LONGEST_SUM); first += TILE_K) {
      // One barrier is enough, since a thread that is behind still reads the other slice.
      stash(block, fetched, slice);
      BARRIER();
      fetched = fetch(block, first + TILE_K);
      UNROLL for (int k = 0; k < TILE_K; ++k) {
        vec4 from_b[QUADS_ACROSS];
        UNROLL for (int j = 0; j < QUADS_ACROSS; ++j) from_b[j] = slices[slice + SLOT(k, TILE_M / 4 + x + j * LANES_ACROSS)];
        UNROLL for (int quad = 0; quad < QUADS_DOWN; ++quad) {
          vec4 from_a = slices[slice + SLOT(k, y + quad * LANES_DOWN)];
          UNROLL for (int i = 0; i < 4; ++i) {
            UNROLL for (int j = 0; j < QUADS_ACROSS; ++j) {
              int sum = (4 * quad + i) * QUADS_ACROSS + j;
              sums[sum] = fma(vec4(from_a[i]), from_b[j], sums[sum]);
            }
          }
        }
      }
      slice = SLICE_QUADS - slice;
    }
    UNROLL for (int i = 0; i < THREAD_M; ++i) {
      UNROLL for (int j = 0; j < QUADS_ACROSS; ++j) {
        int row = top + 4 * (y + i / 4 * LANES_DOWN) + i % 4, column = left + 4 * (x + j * LANES_ACROSS);
        write_quad(batch, row, column, sums[i * QUADS_ACROSS + j], ACCUMULATE || begin > 0);
      }
    }
  }
#define OWN_ROW(i) (top + 4 * (y + (i) / 4 * LANES_DOWN) + (i) % 4)
#define OWN_COLUMN(j) (left + 4 * (x + (j) / 4 * LANES_ACROSS) + (j) % 4)
  EPILOGUE(batch, THREAD_M * THREAD_N, OWN_ROW(item / THREAD_N), OWN_COLUMN(item % THREAD_N))
}
