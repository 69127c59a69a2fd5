#include "python/sequence.h"

#include <cstring>

#include "planning/arena.h"

namespace shunter {
namespace {

// Room for `count` items, on the stack if they are few.
template <class Item>
class Room {
 public:
  explicit Room(std::size_t count)
      : count_(count), items_(count > kFew ? std::allocator<Item>().allocate(count) : few_) {
    std::uninitialized_default_construct_n(items_, count);
  }
  Room(const Room&) = delete;
  ~Room() {
    std::destroy_n(items_, count_);
    if (count_ > kFew) std::allocator<Item>().deallocate(items_, count_);
  }
  Item* data() { return items_; }
  Item& operator[](std::size_t position) { return items_[position]; }

 private:
  static constexpr std::size_t kFew = 12;
  union {  // so that only those in use are made
    Item few_[kFew];
  };
  const std::size_t count_;
  Item* const items_;
};

// The rules of Memory.writing, for several storages. While it lives, other threads wait to read or write them.
class Writing {
 public:
  explicit Writing(const Launcher& launcher) : launcher_(launcher), locked_(launcher) {}
  Writing(const Writing&) = delete;
  ~Writing() {
    const nb::error_scope pending;  // an interrupt's
    for (auto& [storage, buffer] : taken_) {
      storage->host = std::move(buffer);
      storage->uses = 0;
    }
  }

  // A snapshot or a running op keeps the buffer that it holds.
  void make_private(Storage& storage) const {
    if (storage.shared || storage.host.use_count() == 1) return;
    std::shared_ptr<Buffer> duplicate = launcher_.pool->allocate(storage.size);
    std::memcpy(duplicate->data, storage.host->data, storage.size);
    storage.host = std::move(duplicate);
  }

  void take(Storage& storage) {
    if (!storage.host) return;  // another source is a view of it
    taken_.emplace_back(&storage, std::move(storage.host));
    storage.start_new_version();
    // Freeing a device's copy runs Python, so that waits until the end.
    for (nb::object* old : {&storage.copies, &storage.credit}) {
      if (!old->is_none()) stale_.push_back(std::exchange(*old, nb::none()));
    }
  }

 private:
  const Launcher& launcher_;
  std::vector<std::pair<Storage*, std::shared_ptr<Buffer>>> taken_;
  std::vector<nb::object> stale_;
  const Locked locked_;
};

// An elementwise kernel may write over an operand, but not over another view of it.
bool can_overwrite(const Handle& out, const Layout& result, std::span<const Argument> sources) {
  const auto is_safe = [&](const Argument& source) {
    const Handle* x = source.tensor;
    if (!x || !x->storage->may_overlap(*out.storage)) return true;
    return x->storage == out.storage && x->offset == out.offset && layout_in(x->layout) == result;
  };
  return layout_in(out.layout) == result && out.storage->can_overwrite() && std::ranges::all_of(sources, is_safe);
}

Sizes values_of(const std::vector<Index>& numbers, const Registers& registers) {
  Sizes values;
  for (Index number : numbers) values.push_back(registers[number]);
  return values;
}

}  // namespace

Sequence::Sequence(Formulas formulas, Index sources, Sizes varying, std::vector<Index> buffer_bytes,
                   std::vector<Kernel> kernels, std::vector<Stage> stages, std::vector<Result> results)
    : source_count(sources),
      formulas_(std::move(formulas)),
      varying_(varying),
      buffer_bytes_(std::move(buffer_bytes)),
      kernels_(std::move(kernels)),
      stages_(std::move(stages)),
      results_(std::move(results)),
      leaves_as_(buffer_bytes_.size(), kStays),
      last_use_(buffer_bytes_.size(), -1),
      first_use_(buffer_bytes_.size(), -1),
      recent_(stages_.size() <= 8 ? 64 : 16) {
  for (const Result& result : results_) {
    const Index buffer = result.place.slot - source_count;
    if (buffer >= 0 && leaves_as_.at(buffer) == kStays) leaves_as_[buffer] = leaving_count_++;
  }
  for (const Stage& stage : stages_) {
    for (const Place& place : stage.operands) {
      const Index buffer = place.slot - source_count;
      if (buffer < 0) continue;
      last_use_.at(buffer) = &stage - stages_.data();
      if (first_use_[buffer] < 0) first_use_[buffer] = last_use_[buffer];
    }
    const Index output = stage.operands.back().slot;
    if (output < source_count && !written_.contains(output)) written_.push_back(output);
    most_operands_ = std::max(most_operands_, stage.operands.size());
    const Index position = kernels_.at(stage.kernel).weights;
    const Index slot = position < 0 ? source_count : stage.operands.at(position).slot;
    if (slot < source_count && !weights_.contains(slot)) weights_.push_back(slot);
    weights_at_.push_back(slot < source_count ? weights_.position_of(slot) : -1);
  }
}

Sequence::CallSizes Sequence::sizes_of(std::span<const Argument> sources, const Sizes& varying,
                                       const Sizes& more_sizes) {
  CallSizes sizes;
  for (Index position : varying) {
    const Layout& layout = layout_in(sources[position].tensor->layout);
    const Index rank = layout.rank();
    Index* next = sizes.extend(2 * rank);
    for (Index axis = 0; axis < rank; ++axis) {
      next[axis] = layout.shape.data()[axis];
      next[rank + axis] = layout.strides.data()[axis];
    }
  }
  if (!more_sizes.empty()) sizes.append(more_sizes);
  return sizes;
}

// Most results are laid out as an operand is, and then share its object.
nb::object Sequence::layout_of(const Result& result, const Registers& registers, std::span<const Argument> sources) {
  const Sizes shape = values_of(result.shape, registers), strides = values_of(result.strides, registers);
  for (const auto& [tensor, bits] : sources.first(std::min<std::size_t>(sources.size(), 2))) {
    const Layout* known = tensor ? &layout_in(tensor->layout) : nullptr;
    if (known && known->dtype == result.dtype && known->shape == shape && known->strides == strides)
      return tensor->layout;
  }
  std::optional<Layout> layout = Layout::of(result.dtype, shape, strides);
  return layout ? to_python(std::move(*layout)) : nb::object();
}

std::shared_ptr<const Sequence::Bound> Sequence::bind(Launcher& launcher, std::span<const Argument> sources,
                                                      const Sizes& more_sizes, bool is_eager) {
  CallSizes sizes = sizes_of(sources, varying_, more_sizes);
  // A packed form of what is written would be stale before it was read.
  for (Index position : written_) sources[position].tensor->storage->uses = 0;
  for (Index position : weights_)
    sizes.push_back(sources[position].tensor ? static_cast<Index>(sources[position].tensor->storage->reuse()) : 0);
  const std::size_t hash = hash_of(sizes);
  auto& [known_hash, known] = recent_[hash & (recent_.size() - 1)];
  if (known_hash == hash && known && known->epoch == launcher.launches->epoch && known->sizes == sizes) return known;
  // Keeping a plan costs as much as making it, since its memory goes cold. So an eager call's is kept the second time.
  const std::uint16_t mark = hash >> 48;
  const bool may_recur = !is_eager || std::exchange(seen_[hash % seen_.size()], mark) == mark;
  std::shared_ptr<const Bound> bound = make(launcher, sources, sizes, {is_eager, may_recur});
  if (bound && may_recur) std::tie(known_hash, known) = std::pair(hash, bound);
  return bound;
}

std::shared_ptr<const Sequence::Bound> Sequence::make(Launcher& launcher, std::span<const Argument> sources,
                                                      const CallSizes& sizes, Occasion occasion) const {
  Registers registers;
  if (!formulas_.evaluate(std::span(sizes).first(sizes.size() - weights_.size()), registers)) return nullptr;
  auto bound = std::make_shared<Bound>(sizes, launcher.launches->epoch);
  // Planning may take sizes that no memory could hold for granted.
  for (Index bytes : buffer_bytes_) {
    if (registers[bytes] > launcher.pool->limit()) return nullptr;
  }
  if (!place_stages(launcher, registers, occasion, *bound)) return nullptr;
  for (const Result& result : results_) {
    const Place& place = result.place;
    nb::object layout = layout_of(result, registers, sources);
    if (!layout) return nullptr;
    const Index buffer = place.slot - source_count;
    bound->outputs.push_back({{buffer < 0 ? place.slot : source_count + leaves_as_[buffer], registers[place.offset]},
                              std::move(layout),
                              buffer < 0 ? nb::object() : bound->launches[first_use_[buffer]]->backend});
  }
  return bound;
}

bool Sequence::place_stages(Launcher& launcher, const Registers& registers, Occasion occasion, Bound& bound) const {
  constexpr std::size_t kMostStagesWithGil = 8;
  const Index arena_slot = source_count + leaving_count_;
  Room<std::shared_ptr<Launch>> planned(3 * kernels_.size());  // for each Reuse
  Sizes starts = Sizes::filled(buffer_bytes_.size(), -1);      // in the arena, while they live
  Arena arena;
  bound.buffer_bytes = Sizes::filled(leaving_count_, 0);
  bound.launches.reserve(stages_.size());
  bound.operands.reserve(stages_.size() * (most_operands_ + 1));
  for (Index number = 0; number < std::ssize(stages_); ++number) {
    const Stage& stage = stages_[number];
    const Kernel& kernel = kernels_[stage.kernel];
    const Index reuse = weights_at_[number] < 0 ? 0 : bound.sizes[weights_at_[number] - weights_.size()];
    std::shared_ptr<Launch>& launch = planned[3 * stage.kernel + reuse];
    if (!launch) {
      PlanWords words;
      std::ranges::transform(kernel.words, words.extend(std::ssize(kernel.words)),
                             [&](Index word) { return registers.data()[word]; });
      launch = launcher.launches->find(kernel.family, words, static_cast<Reuse>(reuse), occasion.is_eager,
                                       occasion.may_recur);
      if (!launch) return false;
    }
    bound.launches.push_back(launch);
    bound.scratch_bytes = std::max(bound.scratch_bytes, launch->program->plan.scratch_bytes());
    bound.releases_gil |= launch->program->releases_gil || stages_.size() > kMostStagesWithGil;

    const std::size_t first = bound.operands.size();
    for (const auto& [slot, offset] : stage.operands) {
      const Index buffer = slot - source_count;
      if (buffer < 0) {
        bound.operands.push_back({slot, registers[offset]});
      } else if (leaves_as_[buffer] != kStays) {
        bound.buffer_bytes[leaves_as_[buffer]] = registers[buffer_bytes_[buffer]];
        bound.operands.push_back({source_count + leaves_as_[buffer], registers[offset]});
      } else {
        if (starts[buffer] < 0) starts[buffer] = arena.take(registers[buffer_bytes_[buffer]]);
        bound.operands.push_back({arena_slot, starts[buffer] + registers[offset]});
      }
    }
    for (const Place& place : stage.operands) {
      const Index buffer = place.slot - source_count;
      if (buffer < 0 || starts[buffer] < 0 || last_use_[buffer] != number) continue;
      arena.give_back(std::exchange(starts[buffer], -1), registers[buffer_bytes_[buffer]]);
    }
    if (!launch->packing) continue;
    const auto inputs = bound.operands.begin() + first;
    const Place form{arena_slot + 1 + std::ssize(bound.packed), 0};
    bound.packed.push_back({inputs[kernel.weights], launch.get(), kernel.family.get()});
    if (launch->packing->is_sketch) {  // It is one more input. Other forms stand in for the weights.
      bound.operands.insert(inputs + kernel.input_count, form);
    } else {
      inputs[kernel.weights] = form;
    }
  }
  bound.arena_bytes = arena.size();
  if (bound.packed.empty()) return true;
  bound.is_read_packed.assign(source_count, true);
  for (const Place& place : bound.operands) {
    if (place.slot < source_count) bound.is_read_packed[place.slot] = false;
  }
  return true;
}

Sequence::Failure Sequence::run(Launcher& launcher, const Bound& bound, std::span<const Argument> sources,
                                nb::object* results, Handle* out) const {
  const Index arena_slot = source_count + leaving_count_, slot_count = arena_slot + 1 + std::ssize(bound.packed);
  std::optional<Writing> writing;
  if (writes() || out) writing.emplace(launcher);
  if (out && !can_overwrite(*out, layout_in(bound.outputs[0].layout), sources)) return {Failure::kCannotOverwrite};
  for (Index position : written_) {
    Storage& storage = *sources[position].tensor->storage;
    if (!storage.host) return {Failure::kNotOnHost, position};
    writing->make_private(storage);
  }
  // All buffers are taken at one moment. Holding them makes a write on another thread replace them, not change them.
  Room<std::shared_ptr<Buffer>> held(slot_count);
  Room<char*> slots(slot_count + most_operands_ + 2);
  for (Index slot = 0; slot < source_count; ++slot) {
    const auto& [tensor, bits] = sources[slot];
    if (tensor && !(held[slot] = tensor->storage->host)) {
      if (tensor->storage->only_form && !bound.packed.empty() && bound.is_read_packed[slot]) continue;
      return {Failure::kNotOnHost, slot};
    }
    slots[slot] = tensor ? held[slot]->data + tensor->offset : reinterpret_cast<char*>(const_cast<Index*>(&bits));
  }
  for (Index at = 0; at < std::ssize(bound.packed); ++at) {
    const auto& [weights, launch, family] = bound.packed[at];
    const Handle& tensor = *sources[weights.slot].tensor;
    const Index slot = arena_slot + 1 + at;
    const Index offset = tensor.offset + weights.offset;
    held[slot] = tensor.storage->find_packed(*launch->packing, offset);
    if (!held[slot]) held[slot] = launcher.pack(*tensor.storage, offset, family->target_of(*launch), *launch->packing);
    if (!held[slot]) return {Failure::kNotPacked, at};
    slots[slot] = held[slot]->data;
  }
  for (Index slot = source_count; slot < arena_slot; ++slot) {
    held[slot] = out ? out->storage->host : launcher.pool->allocate(bound.buffer_bytes[slot - source_count]);
    slots[slot] = held[slot]->data + (out ? out->offset : 0);
  }
  alignas(kScratchAlignment) char small_arena[20 << 10];
  const Index work_bytes = bound.arena_bytes + bound.scratch_bytes;
  if (work_bytes > Index{sizeof small_arena}) held[arena_slot] = launcher.pool->allocate_scratch(work_bytes);
  slots[arena_slot] = held[arena_slot] ? held[arena_slot]->data : small_arena;

  for (Index position : written_) writing->take(*sources[position].tensor->storage);
  if (out) writing->take(*out->storage);

  const Index stage_count = std::ssize(stages_);
  Room<Ticks> moments(stage_count + 1);
  Failure failure;
  activity.begin();
  {
    const Running running(bound.releases_gil, false);
    const Stop never;
    char **operands = slots.data() + slot_count, *scratch = slots[arena_slot] + bound.arena_bytes;
    const Place* place = bound.operands.data();
    moments[0] = launcher.clock.now();
    for (; failure.at < stage_count; moments[++failure.at] = launcher.clock.now()) {
      const Plan& plan = bound.launches[failure.at]->program->plan;
      for (Index i = 0; i < plan.operand_count(); ++i, ++place) operands[i] = slots[place->slot] + place->offset;
      // A write that has begun is finished, so that the caller's tensor is whole.
      const bool is_a_write = out || stages_[failure.at].operands.back().slot < source_count;
      failure.outcome = plan.run(operands, scratch, is_a_write ? never : running.stop());
      if (failure.outcome.fault != kNoFault) break;
    }
  }
  activity.end();
  raise_if_interrupted(failure.outcome);
  if (failure.at < stage_count) return {Failure::kFault, failure.at, failure.outcome};

  for (Index i = 0; i < stage_count; ++i) {
    launcher.record(*bound.launches[i], moments[i], std::max(moments[i + 1], moments[i] + 1) - moments[i]);
  }
  for (Index position : weights_) {
    if (sources[position].tensor) ++sources[position].tensor->storage->uses;
  }
  if (out) {
    out->backend = bound.outputs[0].backend;
    return {};
  }
  for (const auto& [place, layout, backend] : bound.outputs) {
    auto storage = std::make_shared<Storage>();
    storage->size = bound.buffer_bytes[place.slot - source_count];
    storage->host = std::move(held[place.slot]);
    const Ticks ticks = std::max<Ticks>(1, moments[stage_count] - moments[0]);
    *results++ = launcher.wrap(std::move(storage), layout, place.offset, backend, ticks);
  }
  return {};
}

}  // namespace shunter
