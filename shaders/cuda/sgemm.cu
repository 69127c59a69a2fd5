// float32 matmul. Eight warps, four down and two across, share a square tile. A warp's lanes lie four down and eight
// across, and each keeps PARTS x PARTS blocks of 4 x 4 sums in registers, fed by float4 reads of shared memory.
// The next step of k is fetched while this one is multiplied, and goes to the other half of shared memory.
include product.h;
include panel.h;

constant TILE_M = 128;
constant TILE_N = 128;

typedef Panel<u32, TILE_M> Operand;
constexpr int PARTS = TILE_M / 64, STEP = Operand::STEP;
constexpr int PITCH = TILE_M / 4 + 1;  // in float4s; the spare one spreads a transposing store over the banks
static_assert(GROUP == 256 && TILE_M == TILE_N && TILE_M % 64 == 0 && LONGEST_SUM % STEP == 0, "no such tiling");

shared float4 a_tiles[2][STEP * PITCH];
shared float4 b_tiles[2][STEP * PITCH];

// A tile has one row for each k, whichever way the operand lies.
FN void stage(const Operand& operand, uint4 run, float4* tile) {
  u32* at = (u32*)tile + operand.k * 4 * PITCH + operand.line;
  if (operand.along_k) {
    at[0] = run.x;
    at[4 * PITCH] = run.y;
    at[8 * PITCH] = run.z;
    at[12 * PITCH] = run.w;
  } else {
    *(uint4*)at = run;
  }
}

FN void unpack(float4 four, float* values) {
  values[0] = four.x;
  values[1] = four.y;
  values[2] = four.z;
  values[3] = four.w;
}

// Four neighbours of a row, of which `inside` are within the result.
FN void write(float* at, int stride, int inside, const float* sums, bool add) {
  if (stride == 1 && inside >= 4 && CAST(i64, at) % 16 == 0) {
    float4 old = add ? *(float4*)at : make_float4(0, 0, 0, 0);
    *(float4*)at = make_float4(old.x + sums[0], old.y + sums[1], old.z + sums[2], old.w + sums[3]);
  } else {
    UNROLL for (int j = 0; j < 4; ++j) {
      if (j < inside) at[j * stride] = sums[j] + (add ? at[j * stride] : ZERO);
    }
  }
}

// With two groups on a multiprocessor, one computes while the other is at its barrier. The large tile needs more
// registers than two would leave it.
#undef LAUNCH_BOUNDS
#define LAUNCH_BOUNDS ROOM_FOR_THREADS(PARTS == 1 ? 512 : 256)

KERNEL {
  Tile tile(M, N, TILE_M, TILE_N);
  Operand a(&AT(b0, u32, A_AT(tile.batch, tile.top, 0)), M - tile.top, STRIDE(0, 1), STRIDE(0, 3));
  Operand b(&AT(b1, u32, B_AT(tile.batch, 0, tile.left)), N - tile.left, STRIDE(1, 2), STRIDE(1, 3));
  int warp = THREAD_ID / 32, lane = THREAD_ID % 32;
  int y = warp / 2 * 4 * PARTS + lane / 8, x = warp % 2 * 8 * PARTS + lane % 8;  // in fours

  stage(a, a.fetch(DEPTH), a_tiles[0]);
  stage(b, b.fetch(DEPTH), b_tiles[0]);
  BARRIER();
  int side = 0;
  for (int begin = 0; begin < DEPTH; begin += LONGEST_SUM) {
    float sums[4 * PARTS][4 * PARTS] = {};
    for (int first = begin; first < min(DEPTH, begin + LONGEST_SUM); first += STEP) {
      uint4 a_next = a.fetch(DEPTH - first - STEP), b_next = b.fetch(DEPTH - first - STEP);
      UNROLL for (int k = 0; k < STEP; ++k) {
        float from_a[4 * PARTS], from_b[4 * PARTS];
        UNROLL for (int part = 0; part < PARTS; ++part) {
          unpack(a_tiles[side][k * PITCH + y + 4 * part], from_a + 4 * part);
          unpack(b_tiles[side][k * PITCH + x + 8 * part], from_b + 4 * part);
        }
        UNROLL for (int i = 0; i < 4 * PARTS; ++i) {
          UNROLL for (int j = 0; j < 4 * PARTS; ++j) sums[i][j] += from_a[i] * from_b[j];
        }
      }
      side ^= 1;
      stage(a, a_next, a_tiles[side]);
      stage(b, b_next, b_tiles[side]);
      BARRIER();
    }
    UNROLL for (int i = 0; i < 4 * PARTS; ++i) {
      UNROLL for (int part = 0; part < PARTS; ++part) {
        int row = tile.top + 4 * y + i / 4 * 16 + i % 4, column = tile.left + 4 * x + 32 * part;
        if (row < M && column < N) {
          float* at = &OUT(C_AT(tile.batch, row, column));
          write(at, STRIDE(3, 2), N - column, sums[i] + 4 * part, ACCUMULATE || begin > 0);
        }
      }
    }
  }
#define OWN_ROW(i) (tile.top + 4 * y + (i) / 4 * 16 + (i) % 4)
#define OWN_COLUMN(j) (tile.left + 4 * x + (j) / 4 * 32 + (j) % 4)
  EPILOGUE(tile.batch, 16 * PARTS * PARTS, OWN_ROW(item / (4 * PARTS)), OWN_COLUMN(item % (4 * PARTS)))
}
