// Kernels back to back on one GPU, in one submission with one arena and one status buffer, for any sizes that meet its
// guards. It is a stretch of a pipeline, or one eager op. Its slots and registers are as a Sequence's.
//
// shunter._execution.replay writes it. What is rare, or is a matter of policy, it asks of the engine's Replays.
#pragma once

#include "python/sequence.h"
#include "python/submitters.h"

namespace shunter {

class DeviceSequence : public std::enable_shared_from_this<DeviceSequence> {
 public:
  using Place = Sequence::Place;
  // One call, which several stages may make. Its slots are its operands, its scratch and its status.
  struct Call {
    std::vector<DeviceStep> steps;
    Index scratch_bytes;  // or -1
    Index flops, bytes;
    bool reports;
    std::vector<Index> shapes;  // as the profile takes them
    std::shared_ptr<Launch> launch;
    nb::object profile_kind, reason;
    Ticks sampled_ticks = 0;  // the latest measurement, and the flops and bytes that it was of
    double sampled_work = 0;
  };
  struct Stage {
    Index call;
    std::vector<Place> operands;
    Index indices, length;  // if it is indexed by a source: which, and the axis's length. Otherwise -1.
  };
  struct Range {
    Index variable, low, high;
  };
  struct Description {
    nb::object device;
    nb::object word_fault;  // given the sizes, a stage, a fault and a value, it raises the error
    nb::object demand;
    std::vector<Range> ranges;
    Formulas formulas;
    Index source_count;
    Sizes varying, weights;
    std::vector<bool> takes_number;  // for each source, whether all kernels can have it as an argument
    std::vector<Index> buffer_bytes;
    std::vector<Call> calls;
    std::vector<Stage> stages;
    std::vector<Sequence::Result> results;
  };

  // For one set of sizes.
  struct Bound {
    Sequence::CallSizes sizes;
    Registers registers = {};
    std::vector<Index> starts = {};  // of the buffers in the arena
    Index scratch_start = 0, arena_bytes = 0;
    std::vector<nb::object> layouts = {};                   // of the results
    mutable std::vector<std::shared_ptr<Tally>> rows = {};  // of the profile, for each call
    mutable std::uint64_t profile_resets = 0;
  };

  // Why a run gave no results. Nothing has been changed then.
  struct Failure {
    enum Kind { kNone, kElsewhere, kChanged, kDriver } kind = kNone;
    Index source = 0;
  };

  // A timed run, until its times are known.
  struct Sample {
    std::shared_ptr<DeviceSequence> sequence;
    std::shared_ptr<const Bound> bound;
    nb::object work;
  };

  explicit DeviceSequence(Description description);

  void load(DeviceQueue queue, std::vector<DeviceKernel> kernels);
  // Null if a guard fails.
  std::shared_ptr<const Bound> bind(std::span<const Argument> sources, const Sizes& more_sizes);
  Failure run(Launcher& launcher, const std::shared_ptr<const Bound>& bound, std::span<const Argument> sources,
              nb::object* results, bool is_eager);
  // Enters a timed run in the profile.
  void record(Launcher& launcher, const Bound& bound, const QueuedWork& work, Ticks start);
  // 0 for a tensor that is not on its device, 1 for one that is on the host too, and otherwise 2.
  Index residence_of(const Argument& source) const;

  Index source_count() const { return is_.source_count; }
  Index varying_end() const { return is_.varying.empty() ? 0 : is_.varying[-1] + 1; }
  std::size_t result_count() const { return is_.results.size(); }

 private:
  class Run;

  Ticks expected_ticks(const Bound& bound, const Call& call) const;
  bool is_due_for_timing(const Launcher& launcher, Ticks expected, bool is_eager);
  void add_to_profile(Launcher& launcher, const Bound& bound, Index call, Ticks ticks) const;

  Description is_;
  std::optional<DeviceQueue> queue_;
  std::vector<DeviceKernel> kernels_;
  Sizes written_;                            // the sources that a kernel changes
  std::vector<Index> leaves_as_;             // for each buffer, its place among the results; or -1
  std::vector<Index> first_use_, last_use_;  // for each buffer, a stage
  std::size_t most_operands_ = 0;
  bool reports_ = false;
  std::shared_ptr<const Bound> latest_;
  // Since the profile was reset; and since a run was timed.
  std::uint64_t profile_resets_ = 0, runs_ = 0, untimed_runs_ = 0;
  Ticks untimed_ticks_ = 0;
};

}  // namespace shunter
