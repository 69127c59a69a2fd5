// Where the windows of a convolution or a pooling lie, in images whose channels are contiguous.
// A tap is one place in a window. Windows are numbered through all images, along the last axis first.
#pragma once

#include "steps/step.h"

namespace shunter {

struct WindowAxis {
  Index length = 1, count = 1;  // of the image's places, and of the windows
  Index taps = 1, stride = 1, dilation = 1, padding = 0;
  Index step = 0;  // in bytes, from one place to the next

  static WindowAxis read(Words& w) { return {w.next(), w.next(), w.next(), w.next(), w.next(), w.next(), w.next()}; }

  Index place(Index window, Index tap) const { return window * stride + tap * dilation - padding; }
  bool is_inside(Index at) const { return 0 <= at && at < length; }
  // The first window in which this tap is at `at` or beyond.
  Index first_reaching(Index at, Index tap) const {
    return std::min(count, divide_up(std::max<Index>(0, at - place(0, tap)), stride));
  }
};

class Windows {
 public:
  // A line is the windows that differ only along the last axis.
  struct Line {
    const char* image;
    Index plane, row;
  };

  explicit Windows(Words& words)
      : channels(words.next()),
        image_step(words.next()),
        planes(WindowAxis::read(words)),
        rows(WindowAxis::read(words)),
        columns(WindowAxis::read(words)) {}

  Index taps() const { return planes.taps * rows.taps * columns.taps; }

  Line line(const char* images, Index number) const {
    const Index plane = number / rows.count;
    return {images + plane / planes.count * image_step, plane % planes.count, number % rows.count};
  }

  // The row of the image that one row of taps reads. Null if that is all padding.
  const char* image_row(const Line& line, Index tap_row) const {
    const Index plane = planes.place(line.plane, tap_row / rows.taps), row = rows.place(line.row, tap_row % rows.taps);
    return planes.is_inside(plane) && rows.is_inside(row) ? line.image + plane * planes.step + row * rows.step
                                                          : nullptr;
  }

  const Index channels, image_step;
  const WindowAxis planes, rows, columns;
};

// The left factor of a convolution: a row for each window, with the channels of one tap after another.
// Only the few rows and columns that are being multiplied ever exist.
class Patches : Windows {
 public:
  explicit Patches(Words& words) : Windows(words) {
    for (Index tap = 0; tap < columns.taps; ++tap) {
      inside_.emplace_back(columns.first_reaching(0, tap), columns.first_reaching(columns.length, tap));
    }
  }

  void gather(const KernelTable& kernels, Matrix to, const char* images, Index window, Index count, Index first,
              Index depth) const {
    for (Index number = window / columns.count, start = window % columns.count; count > 0; ++number, start = 0) {
      const Index length = std::min(count, columns.count - start);
      gather_from_line(kernels, to, line(images, number), start, start + length, first, depth);
      to = corner_of(to, length, 0);
      count -= length;
    }
  }

 private:
  void gather_from_line(const KernelTable& kernels, Matrix to, const Line& at, Index start, Index end, Index first,
                        Index depth) const {
    const Index item = to.column_stride;
    Index channel = first % channels, tap = first / channels % columns.taps, tap_row = first / channels / columns.taps;
    const char* row = image_row(at, tap_row);
    for (Index piece; depth > 0; depth -= piece, to.data += piece * item, channel = 0) {
      piece = std::min(depth, channels - channel);
      const Index low = row ? std::clamp(inside_[tap].first, start, end) : end;
      const Index high = std::clamp(inside_[tap].second, low, end);
      for (Index i = start; i < low; ++i) std::fill_n(corner_of(to, i - start, 0).data, piece * item, 0);
      for (Index i = high; i < end; ++i) std::fill_n(corner_of(to, i - start, 0).data, piece * item, 0);
      if (low < high) {
        char* from = const_cast<char*>(row) + columns.place(low, tap) * columns.step + channel * item;
        kernels.copy_short_rows(corner_of(to, low - start, 0), {from, columns.stride * columns.step, item}, high - low,
                                piece * item);
      }
      if (++tap < columns.taps) continue;
      tap = 0;
      row = image_row(at, ++tap_row);
    }
  }

  std::vector<std::pair<Index, Index>> inside_;  // for each tap of a row, the windows in which it is not padding
};

}  // namespace shunter
