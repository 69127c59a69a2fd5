// Pooling, and a convolution that keeps each channel to itself. Taps in the padding are left out.
#include "steps/windows.h"

#include "steps/block_program.h"

namespace shunter {
namespace {

class WindowsStep final : public Step {
 public:
  WindowsStep(const KernelTable& table, Words& words)
      : Step(table, words),
        how_(static_cast<WindowFold>(words.next())),
        count_(words.next()),
        windows_(words),
        x_(words),
        weights_(words),
        out_(words),
        epilogue_(read_optional_program(table, words)),
        window_bytes_(windows_.channels * kItemSize[out_.dtype]),
        tap_bytes_(round_up(windows_.taps() * sizeof(Tap), kScratchAlignment)),
        first_whole_(windows_.columns.first_reaching(0, 0)),
        last_whole_(windows_.columns.first_reaching(windows_.columns.length, windows_.columns.taps - 1)) {
    worker_scratch_bytes = tap_bytes_ + (epilogue_ ? epilogue_->scratch_bytes() : 0);
  }

  void run(Run& run) const override {
    const Index line_length = windows_.columns.count, at_once = round_up(divide_up(kBytesAtOnce, window_bytes_), 4);
    for_ranges(run, count_, items_in_range(windows_.channels * windows_.taps() / 4),
               [&](Index first, Index last, char* scratch) {
                 if (epilogue_) epilogue_->begin(scratch + tap_bytes_);
                 for (Index count; first < last; first += count) {
                   count = std::min({last - first, line_length - first % line_length, at_once});
                   const Matrix out = corner_of(out_.matrix(run, {}, 0), first, 0);
                   fold(run, windows_.line(x_.start(run), first / line_length), first % line_length, count, out.data,
                        reinterpret_cast<Tap*>(scratch));
                   if (epilogue_)
                     epilogue_->compute(run, {0, first, 0, count, windows_.channels}, out, scratch + tap_bytes_);
                 }
               });
  }

 private:
  static constexpr Index kBytesAtOnce = 16 << 10;  // so that the epilogue finds them in the cache

  // Windows that reach into the padding of the last axis are taken one by one, and the others together.
  void fold(const Run& run, const Windows::Line& line, Index window, Index count, char* out, Tap* taps) const {
    const WindowAxis& columns = windows_.columns;
    for (Index together; count > 0; count -= together, window += together, out += together * window_bytes_) {
      together = first_whole_ <= window && window < last_whole_ ? std::min(count, last_whole_ - window) : 1;
      Tap* next = taps;
      for (Index tap_row = 0; tap_row < windows_.planes.taps * windows_.rows.taps; ++tap_row) {
        const char* row = windows_.image_row(line, tap_row);
        for (Index tap = 0; row && tap < columns.taps; ++tap) {
          if (!columns.is_inside(columns.place(window, tap))) continue;
          const Index weight = how_ == kWeightedTaps ? (tap_row * columns.taps + tap) * window_bytes_ : 0;
          *next++ = {row + columns.place(window, tap) * columns.step, weights_.start(run) + weight};
        }
      }
      kernels.numeric[out_.dtype].fold_windows[how_](
          {out, taps, next - taps, together, columns.stride * columns.step, windows_.channels});
    }
  }

  WindowFold how_;
  Index count_;
  Windows windows_;
  Operand x_, weights_, out_;
  std::unique_ptr<BlockProgram> epilogue_;
  Index window_bytes_, tap_bytes_;
  Index first_whole_, last_whole_;  // the windows of a line that have no padding along it
};

}  // namespace

std::unique_ptr<Step> read_windows(const KernelTable& kernels, Words& words) {
  return std::make_unique<WindowsStep>(kernels, words);
}

}  // namespace shunter
