// Kernels back to back on the CPU, in one call without the GIL, for any sizes that meet its guards.
// It is a stretch of a pipeline, or one eager op. A view is a sequence without kernels.
//
// Its slots are the caller's sources and then its own buffers, and a kernel may write to either.
// Every size, stride and offset in it is the number of a
// register of its formulas. Those start from the shape and strides of each varying source, and then any further sizes.
#pragma once

#include "planning/formulas.h"
#include "python/launcher.h"

namespace shunter {

// A tensor; or without one, a number.
struct Argument {
  const Handle* tensor;
  Index bits;
};

class Sequence {
 public:
  using CallSizes = Integers<12>;
  struct Place {
    Index slot, offset;
  };
  struct Kernel {
    std::shared_ptr<Family> family;
    std::vector<Index> words;  // of a Problem
    Index input_count, weights;
  };
  struct Stage {
    Index kernel;
    std::vector<Place> operands;
  };
  struct Result {
    Place place;
    DType dtype;
    std::vector<Index> shape, strides;
  };

  // The sequence for one set of sizes. Its slots are the sources, the buffers that leave, the arena and packed forms.
  struct Bound {
    struct Output {
      Place place;
      nb::object layout, backend;
    };
    struct Packed {
      Place weights;
      const Launch* launch;
      const Family* family;
    };

    CallSizes sizes;
    std::uint64_t epoch;
    std::vector<std::shared_ptr<Launch>> launches = {};  // for each stage
    std::vector<Place> operands = {};                    // of one stage after another
    std::vector<Output> outputs = {};
    std::vector<Packed> packed = {};
    std::vector<bool> is_read_packed = {};  // for each source, whether in no other way; empty if none is
    Sizes buffer_bytes = {};
    Index arena_bytes = 0, scratch_bytes = 0;
    bool releases_gil = false;
  };

  Sequence(Formulas formulas, Index source_count, Sizes varying, std::vector<Index> buffer_bytes,
           std::vector<Kernel> kernels, std::vector<Stage> stages, std::vector<Result> results);

  static CallSizes sizes_of(std::span<const Argument> sources, const Sizes& varying, const Sizes& more_sizes);
  // Null if it is too large.
  static nb::object layout_of(const Result& result, const Registers& registers, std::span<const Argument> sources);

  // Null if a guard fails; or if Python should decide this eager call.
  std::shared_ptr<const Bound> bind(Launcher& launcher, std::span<const Argument> sources, const Sizes& more_sizes,
                                    bool is_eager);

  // Why a run gave no results.
  struct Failure {
    enum Kind { kNone, kNotOnHost, kNotPacked, kFault, kCannotOverwrite } kind = kNone;
    Index at = 0;  // which source, which packed form, or which stage
    Outcome outcome = {};
  };
  // With `out`, it is one elementwise kernel, and writes there in place of giving a result.
  Failure run(Launcher& launcher, const Bound& bound, std::span<const Argument> sources, nb::object* results,
              Handle* out = nullptr) const;

  bool writes() const { return !written_.empty(); }
  bool has_kernels() const { return !stages_.empty(); }
  const Index source_count;

 private:
  static constexpr Index kStays = -1;
  struct Occasion {
    bool is_eager, may_recur;
  };

  std::shared_ptr<const Bound> make(Launcher& launcher, std::span<const Argument> sources, const CallSizes& sizes,
                                    Occasion occasion) const;
  bool place_stages(Launcher& launcher, const Registers& registers, Occasion occasion, Bound& bound) const;

  const Formulas formulas_;
  const Sizes varying_;
  const std::vector<Index> buffer_bytes_;
  const std::vector<Kernel> kernels_;
  const std::vector<Stage> stages_;
  const std::vector<Result> results_;
  Sizes written_;                  // the sources that a kernel changes
  Sizes weights_;                  // the sources that a kernel might read packed
  std::vector<Index> weights_at_;  // for each stage, which of those it reads; or -1
  std::vector<Index> leaves_as_;   // for each buffer, its number among those that leave; or kStays
  std::vector<Index> last_use_;    // for each buffer, a stage
  std::vector<Index> first_use_;   // likewise
  Index leaving_count_ = 0;
  std::size_t most_operands_ = 0;
  std::vector<std::pair<std::size_t, std::shared_ptr<const Bound>>> recent_;  // by the hash of their sizes
  std::array<std::uint16_t, 512> seen_ = {};                                  // likewise, a few more bits of that hash
};

void bind_sequence(nb::module_& m);

}  // namespace shunter
