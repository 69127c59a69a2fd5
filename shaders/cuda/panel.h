// A group's walk along k through WIDTH lines of an operand: rows of a, or columns of b.
// At each step every thread fetches one run of 16 bytes, which lies along whichever axis is contiguous.

template <typename Bits, int WIDTH>
struct Panel {
  static constexpr int RUN = 16 / sizeof(Bits), STEP = GROUP * RUN / WIDTH;

  const Bits* at;
  int lines, run_stride, k_stride;
  int line, k;  // where this thread's run begins within a step
  bool along_k, is_vector;

  // `corner` is the first line's first element, and `lines_left` counts from that line to the operand's edge.
  FN Panel(const Bits* corner, int lines_left, int line_stride, int depth_stride) {
    lines = lines_left;
    k_stride = depth_stride;
    along_k = k_stride == 1;
    run_stride = along_k ? 1 : line_stride;
    line = along_k ? THREAD_ID / (STEP / RUN) : THREAD_ID % (WIDTH / RUN) * RUN;
    k = along_k ? THREAD_ID % (STEP / RUN) * RUN : THREAD_ID / (WIDTH / RUN);
    at = corner + CAST(i64, line) * line_stride + CAST(i64, k) * k_stride;
    // A step is a multiple of 16 bytes, so a run that starts aligned stays so.
    is_vector = run_stride == 1 && CAST(i64, at) % 16 == 0 && line + (along_k ? 1 : RUN) <= lines;
  }

  // The next run, with zeros past either edge.
  FN uint4 fetch(int depth_left) {
    uint4 run;
    if (is_vector && depth_left >= STEP) {
      run = *(const uint4*)at;
    } else {
      int inside = along_k ? (line < lines ? depth_left - k : 0) : (k < depth_left ? lines - line : 0);
      u32 packed[4] = {0, 0, 0, 0};
      UNROLL for (int i = 0; i < RUN; ++i) {
        if (i < inside) packed[i * 4 / RUN] |= CAST(u32, at[i * run_stride]) << i % (RUN / 4) * 16;
      }
      run = make_uint4(packed[0], packed[1], packed[2], packed[3]);
    }
    at += CAST(i64, STEP) * k_stride;
    return run;
  }
};

// Which tile a group makes. Groups go down a band of rows before across, so those that run together share L2.
struct Tile {
  enum { BAND = 8 };
  int batch, top, left;

  FN Tile(int rows, int columns, int height, int width) {
    int down = (rows + height - 1) / height, across = (columns + width - 1) / width;
    int number = GROUP_ID % (down * across), first = number / (BAND * across) * BAND;
    int band = min(down - first, CAST(int, BAND)), within = number - first * across;
    batch = GROUP_ID / (down * across);
    top = (first + within % band) * height;
    left = within / band * width;
  }
};
