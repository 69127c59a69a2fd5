#include "python/sequence.h"

#include <string>

namespace shunter {

Sequence::Sequence(std::vector<Source> sources, std::vector<Launch::Output> outputs, Index arena_bytes,
                   std::vector<Stage> stages)
    : sources_(std::move(sources)), outputs_(std::move(outputs)), arena_bytes_(round_up(arena_bytes, 64)) {
  constexpr std::size_t kMostStagesWithGil = 8;
  for (auto& [entry, places] : stages) {
    Launch& launch = nb::cast<Launch&>(entry);
    const Program& program = nb::cast<const Program&>(launch.program);
    if (std::ssize(places) != program.plan.operand_count()) throw std::invalid_argument("wrong number of operands");
    stage_scratch_bytes_ = std::max(stage_scratch_bytes_, program.plan.scratch_bytes());
    most_operands_ = std::max(most_operands_, places.size());
    releases_gil_ |= program.releases_gil || stages.size() > kMostStagesWithGil;
    keeps_stages_alive_.insert(keeps_stages_alive_.end(), {entry, launch.program});
    stages_.push_back({&launch, &program, std::move(places)});
  }
}

nb::object Sequence::run(Launcher& launcher, const nb::list& tensors, bool resolved) const {
  // Holding the buffers makes a write on another thread replace them and not change them.
  std::vector<std::shared_ptr<Buffer>> held;
  std::vector<char*> slots;
  held.reserve(sources_.size() + outputs_.size() + 1);
  slots.reserve(held.capacity() + most_operands_ + 1);
  for (const auto& [position, offset, packing] : sources_) {
    const Handle& tensor = nb::cast<const Handle&>(tensors[resolved ? std::ssize(held) : position]);
    const bool packed = !resolved && !packing.is_none();
    held.push_back(packed ? tensor.storage->find_packed(packing, tensor.offset + offset) : tensor.storage->host);
    if (!held.back()) return nb::none();
    slots.push_back(held.back()->data + (packed ? 0 : tensor.offset));
  }
  for (const Launch::Output& output : outputs_) held.push_back(launcher.allocate(output.bytes));
  held.push_back(launcher.allocate(scratch_bytes()));
  for (std::size_t i = slots.size(); i < held.size(); ++i) slots.push_back(held[i]->data);
  char* scratch = slots.back() + arena_bytes_;
  slots.resize(held.size() + most_operands_ + 1);
  char** operands = slots.data() + held.size();

  static const std::atomic<bool> never = false;
  std::vector<Ticks> moments;
  moments.reserve(stages_.size() + 1);
  Outcome outcome{kNoFault, 0};
  activity.begin();
  {
    const WithoutGil released(releases_gil_);
    moments.push_back(launcher.clock().now());
    for (const Bound& stage : stages_) {
      std::ranges::transform(stage.places, operands, [&](Place place) { return slots[place.first] + place.second; });
      outcome = stage.program->plan.run(operands, scratch, never);
      if (outcome.fault != kNoFault) break;
      moments.push_back(launcher.clock().now());
    }
  }
  activity.end();
  if (outcome.fault != kNoFault) return nb::make_tuple(moments.size() - 1, int{outcome.fault}, outcome.value);
  for (std::size_t i = 0; i < stages_.size(); ++i) {
    launcher.record(*stages_[i].launch, moments[i], std::max(moments[i + 1], moments[i] + 1) - moments[i]);
  }

  nb::list results;
  for (std::size_t i = 0; i < outputs_.size(); ++i) {
    results.append(
        launcher.wrap_output(outputs_[i], std::move(held[sources_.size() + i]), moments.back() - moments[0]));
  }
  return results;
}

nb::bytes states_of(const nb::list& tensors) {
  std::string states;
  for (nb::handle tensor : tensors) {
    const Storage& storage = *nb::cast<const Handle&>(tensor).storage;
    states +=
        static_cast<char>(storage.reused() | storage.shared << 1 | !storage.host << 2 | !storage.copies.is_none() << 3);
  }
  return nb::bytes(states.data(), states.size());
}

}  // namespace shunter
