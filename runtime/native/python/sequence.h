// A stretch of a pipeline on the CPU: its kernels back to back, in one call without the GIL.
#pragma once

#include <tuple>

#include "python/launcher.h"

namespace shunter {

class Sequence {
 public:
  // A slot and an offset into it. The slots are the sources, then the outputs, then the arena.
  using Place = std::pair<Index, Index>;
  // Which of the caller's tensors; an offset into it; and the key of the packed form that stands in for it, or None.
  using Source = std::tuple<Index, Index, nb::object>;
  using Stage = std::pair<nb::object, std::vector<Place>>;  // a Launch, and its operands

  // Values that never leave the sequence live in the arena, at the places that the planner gave them.
  Sequence(std::vector<Source> sources, std::vector<Launch::Output> outputs, Index arena_bytes,
           std::vector<Stage> stages);

  Index scratch_bytes() const { return arena_bytes_ + stage_scratch_bytes_; }

  // The outputs, as tensors. Or None if a source is not on the host or not packed; with `resolved`, the tensors are the
  // sources themselves, one for each. A fault gives (stage, fault, value) in place of the list.
  nb::object run(Launcher& launcher, const nb::list& tensors, bool resolved) const;

 private:
  struct Bound {
    Launch* launch;
    const Program* program;
    std::vector<Place> places;
  };

  std::vector<Source> sources_;
  std::vector<Launch::Output> outputs_;
  std::vector<Bound> stages_;
  std::vector<nb::object> keeps_stages_alive_;
  Index arena_bytes_, stage_scratch_bytes_ = 0;
  std::size_t most_operands_ = 0;
  bool releases_gil_ = false;
};

// What a plan depends on besides layouts, as a byte for each tensor: whether it is worth packing, and where it is.
nb::bytes states_of(const nb::list& tensors);

}  // namespace shunter
