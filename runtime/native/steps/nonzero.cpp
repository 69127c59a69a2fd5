// The indices of a vector's first `count` elements that are not 0, and kNoIndex for any that are lacking.
// It goes in rounds, until it has enough. In each, threads mark and count their pieces, and then know where to write.
#include <bit>

#include "steps/step.h"

namespace shunter {
namespace {

class NonzeroStep final : public Step {
 public:
  NonzeroStep(const KernelTable& table, Words& words)
      : Step(table, words),
        length_(words.next()),
        count_(words.next()),
        x_(words),
        out_(words),
        pieces_in_round_(std::min<Index>(divide_up(length_, kPiece), threads > 1 ? 16 * threads : 1)) {
    worker_scratch_bytes = staging_bytes(x_, kBool, 1, std::min(length_, kPiece));
    shared_scratch_bytes = pieces_in_round_ * sizeof(Piece);
  }

  void run(Run& run) const override {
    Index* out = reinterpret_cast<Index*>(out_.start(run));
    Piece* pieces = reinterpret_cast<Piece*>(shared_scratch(run));
    Index found = 0;
    for (Index start = 0; start < length_ && found < count_; start += pieces_in_round_ * kPiece) {
      const Index round = std::min(pieces_in_round_, divide_up(length_ - start, kPiece));
      for_ranges(run, round, round, [&](Index first, Index last, char* staging) {
        for (Index i = first; i < last; ++i) mark(run, pieces[i], start + i * kPiece, staging);
      });
      if (run.cancelled) return;
      for (Index i = 0; i < round; found += pieces[i++].count) pieces[i].before = found;
      for_ranges(run, round, round, [&](Index first, Index last, char*) {
        for (Index i = first; i < last; ++i) write(out, pieces[i], start + i * kPiece);
      });
    }
    if (found >= count_) return;
    for_ranges(run, count_ - found, items_in_range(1),
               [&](Index first, Index last, char*) { std::fill(out + found + first, out + found + last, kNoIndex); });
  }

 private:
  static constexpr Index kPiece = 1 << 14;

  struct Piece {
    Index count, before;  // of elements that are not 0
    std::uint64_t bits[kPiece / 64];
  };

  void mark(const Run& run, Piece& piece, Index start, char* staging) const {
    const Index size = std::min(kPiece, length_ - start);
    const Matrix x = corner_of({x_.start(run), 0, x_.strides[0]}, 0, start);
    piece.count = kernels.mark_true(piece.bits, contiguous_rows(x, x_.dtype, kBool, 1, size, staging).data, size);
  }

  void write(Index* out, const Piece& piece, Index start) const {
    const Index end = std::min(count_, piece.before + piece.count);
    for (Index next = piece.before, word = 0; next < end; ++word) {
      for (std::uint64_t bits = piece.bits[word]; bits && next < end; bits &= bits - 1) {
        out[next++] = start + 64 * word + std::countr_zero(bits);
      }
    }
  }

  Index length_, count_;
  Operand x_, out_;
  Index pieces_in_round_;
};

}  // namespace

std::unique_ptr<Step> read_nonzero(const KernelTable& kernels, Words& words) {
  return std::make_unique<NonzeroStep>(kernels, words);
}

}  // namespace shunter
