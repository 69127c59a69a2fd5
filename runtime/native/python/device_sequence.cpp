#include "python/device_sequence.h"

#include <nanobind/stl/shared_ptr.h>

#include <cstring>

#include "planning/arena.h"

namespace shunter {
namespace {

constexpr Index kStatusBytes = 16;  // for each stage

// Interned, and never freed.
struct Name : nb::handle {
  Name(const char* text) : nb::handle(PyUnicode_InternFromString(text)) {}
};

nb::object call_method(nb::handle self, const Name& name, std::initializer_list<PyObject*> arguments = {}) {
  return call_python(nb::getattr(self, name), arguments);
}

nb::handle copy_on(const Storage& storage, nb::handle device) {
  return storage.copies.is_none() ? nullptr : PyDict_GetItem(storage.copies.ptr(), device.ptr());
}

DeviceBuffer* buffer_of(nb::handle block) {
  static const Name kBindable("bindable");
  return nb::inst_ptr<DeviceBuffer>(nb::getattr(block, kBindable));
}

template <class Integer>
bool are_in_range(const char* data, Index count, Index length) {
  // NO_INDEX is outside at any length. Without a branch, the loop takes vectors.
  const std::uint64_t reach = std::min<Index>(length, INT32_MAX);
  std::uint64_t outside = 0;
  for (Index index : std::span(reinterpret_cast<const Integer*>(data), count)) {
    outside |= (index + reach) | (reach - 1 - index);
  }
  return outside >> 63 == 0;
}

}  // namespace

// One run's tensors and blocks.
class DeviceSequence::Run {
 public:
  Run(DeviceSequence& sequence, Launcher& launcher, const Bound& bound, std::span<const Argument> sources)
      : sequence_(sequence),
        is_(sequence.is_),
        bound_(bound),
        sources_(sources),
        slots_(sources.size() + is_.buffer_bytes.size()),
        blocks_(sources.size()),
        versions_(sources.size()) {
    static const Name kReplays("replays"), kMoments("moments");
    replays_ = nb::getattr(launcher.self, kReplays);
    moment_ = nb::steal(PyIter_Next(nb::getattr(replays_, kMoments).ptr()));
  }

  // All at one moment, since no Python runs meanwhile. False if the source has to be moved first.
  bool take_source(Index slot) {
    static const Name kBuffer("buffer"), kUsedAt("used_at"), kReports("reports");
    const Handle* tensor = sources_[slot].tensor;
    if (!tensor) {
      slots_[slot] = {nullptr, sources_[slot].bits};
      if (!is_.takes_number[slot]) uploads_.push_back({slot, nullptr});
      return true;
    }
    const Storage& storage = *tensor->storage;
    versions_[slot] = storage.version;
    if (const nb::handle copy = storage.shared ? nullptr : copy_on(storage, is_.device)) {
      nb::setattr(copy, kUsedAt, moment_);
      blocks_[slot] = nb::getattr(copy, kBuffer);
      slots_[slot] = {buffer_of(blocks_[slot]), tensor->offset};
      if (PyTuple_GET_SIZE(nb::getattr(blocks_[slot], kReports).ptr())) doubtful_blocks_.push_back(blocks_[slot]);
      return true;
    }
    if (!storage.host || is_written(storage)) return false;
    if (is_.takes_number[slot]) {
      slots_[slot] = {nullptr, 0};
      std::memcpy(&slots_[slot].offset, storage.host->data + tensor->offset, layout_in(tensor->layout).bytes());
      return true;
    }
    uploads_.push_back({slot, storage.host});
    return storage.size <= kMostWrittenBytes;
  }

  // What is not needed after the run goes at the arena's end.
  void allocate() {
    Index arena_bytes = bound_.arena_bytes;
    const auto room_for = [&](Index bytes) {
      return std::exchange(arena_bytes, arena_bytes + round_up(std::max<Index>(1, bytes), kWindowAlignment));
    };
    for (Upload& upload : uploads_) {
      const auto same = std::ranges::find(uploads_, upload.host, &Upload::host);
      upload.is_repeat = upload.host && &*same != &upload;
      if (upload.is_repeat) {
        std::tie(upload.block, upload.start) = std::pair(same->block, same->start);
      } else if (upload.host && !sources_[upload.slot].tensor->storage->shared) {
        upload.block = new_block(size_of(upload));
      } else {
        upload.start = room_for(size_of(upload));
      }
    }
    if (sequence_.reports_) {
      for (const Stage& stage : is_.stages) verdicts_.push_back(verdict_on(stage));
      if (std::ranges::max(verdicts_) == kRight) status_region_.offset = room_for(status_bytes());
      if (std::ranges::max(verdicts_) != kRight) status_ = new_block(status_bytes());
    }
    // A driver is slow to allocate, so small arenas come in few sizes.
    const bool is_small = 64 << 10 < arena_bytes && arena_bytes < 32 << 20;
    if (arena_bytes) arena_ = new_block(is_small ? std::bit_ceil<std::uint64_t>(arena_bytes) : arena_bytes);
    DeviceBuffer* arena = arena_ ? buffer_of(arena_) : nullptr;
    status_region_.buffer = status_ ? buffer_of(status_) : arena;
    for (const Upload& upload : uploads_) {
      const Handle* tensor = sources_[upload.slot].tensor;
      slots_[upload.slot] = {upload.block ? buffer_of(upload.block) : arena,
                             upload.start + (tensor ? tensor->offset : 0)};
    }
    results_.resize(is_.results.size());
    for (std::size_t buffer = 0; buffer < is_.buffer_bytes.size(); ++buffer) {
      DeviceRegion& region = slots_[sources_.size() + buffer];
      if (const Index result = sequence_.leaves_as_[buffer]; result >= 0) {
        results_[result] = new_block(bound_.registers[is_.buffer_bytes[buffer]]);
        region = {buffer_of(results_[result]), 0};
      } else {
        region = {arena, bound_.starts[buffer]};
      }
    }
    scratch_ = {arena, bound_.scratch_start};
  }

  // A bad index is an error of whoever reads a result. But no write may follow one, so a run that writes waits.
  void submit(TimedWork* timed) {
    static const Name kInherited("inherited"), kReport("report"), kSettle("settle");
    const bool writes = !sequence_.written_.empty();
    if (!doubtful_blocks_.empty()) {
      reports_ = call_method(replays_, kInherited, {nb::cast(doubtful_blocks_).ptr(), writes ? Py_True : Py_False});
    }
    for (Index first = 0, end = 0; first < std::ssize(is_.stages); first = end) {
      Verdict worst = kRight;
      for (; end < std::ssize(is_.stages) && !(worst != kRight && is_a_write(is_.stages[end])); ++end) {
        if (sequence_.reports_) worst = std::max(worst, verdicts_[end]);
      }
      issue(first, end, timed);
      if (has_written) make_other_copies_stale();
      if (worst == kRight) continue;
      const nb::object report = call_method(replays_, kReport,
                                            {is_.device.ptr(), status_.ptr(), nb::int_(is_.stages.size()).ptr(),
                                             is_.word_fault.ptr(), to_python(bound_.sizes).ptr()});
      if (writes || worst == kSuspect) {
        call_method(report, kSettle);
      } else {
        reports_ = reports_ ? reports_ + nb::make_tuple(report) : nb::make_tuple(report);
      }
    }
  }

  // Whether another thread wrote to a source after it was taken. The kernels may then have seen two versions.
  bool has_raced() const {
    for (std::size_t slot = 0; slot < sources_.size() && sequence_.written_.empty(); ++slot) {
      if (sources_[slot].tensor && sources_[slot].tensor->storage->version != versions_[slot]) return true;
    }
    return false;
  }

  void keep_uploads() const {
    static const Name kUploaded("uploaded");
    for (const Upload& upload : uploads_) {
      if (!upload.host || upload.is_repeat) continue;
      call_method(replays_, kUploaded,
                  {nb::cast(sources_[upload.slot].tensor->storage).ptr(), nb::int_(versions_[upload.slot]).ptr(),
                   is_.device.ptr(), upload.block ? upload.block.ptr() : Py_None});
    }
  }

  std::shared_ptr<Storage> storage_of(Index result, Index bytes) const {
    static const Name kReports("reports"), kNewCopy("new_copy");
    if (reports_) nb::setattr(results_[result], kReports, reports_);
    auto storage = std::make_shared<Storage>();
    storage->size = bytes;
    call_method(replays_, kNewCopy,
                {nb::cast(storage).ptr(), is_.device.ptr(), results_[result].ptr(), is_.demand.ptr()});
    return storage;
  }

  nb::handle replays() const { return replays_; }

  bool has_written = false;

 private:
  enum Verdict { kRight, kUnknown, kSuspect };
  // What travels with the submission: a small tensor; or without one, a number.
  struct Upload {
    Index slot;
    std::shared_ptr<Buffer> host;
    bool is_repeat = false;
    nb::object block = {};  // if it stays on the device; otherwise it is in the arena
    Index start = 0;
  };

  Index size_of(const Upload& upload) const { return upload.host ? sources_[upload.slot].tensor->storage->size : 8; }
  Index status_bytes() const { return sequence_.reports_ ? kStatusBytes * std::ssize(is_.stages) : 0; }
  bool is_a_write(const Stage& stage) const { return stage.operands.back().slot < is_.source_count; }
  bool is_written(const Storage& storage) const {
    return std::ranges::any_of(sequence_.written_,
                               [&](Index at) { return sources_[at].tensor->storage.get() == &storage; });
  }

  nb::object new_block(Index bytes) const {
    static const Name kAllocate("allocate");
    return call_method(replays_, kAllocate, {is_.device.ptr(), nb::int_(bytes).ptr(), moment_.ptr()});
  }

  // Whether a stage may meet bad data. A few indices that the host has are looked at here.
  Verdict verdict_on(const Stage& stage) const {
    if (!is_.calls[stage.call].reports) return kRight;
    const Handle* tensor = stage.indices < 0 ? nullptr : sources_[stage.indices].tensor;
    if (!tensor || !tensor->storage->host || is_written(*tensor->storage)) return kUnknown;
    const Layout& layout = layout_in(tensor->layout);
    if (!layout.is_dense() || layout.bytes() > kMostWrittenBytes) return kUnknown;
    if (layout.dtype != kInt32 && layout.dtype != kInt64) return kUnknown;
    const auto check = layout.dtype == kInt32 ? are_in_range<std::int32_t> : are_in_range<std::int64_t>;
    return check(tensor->storage->host->data + tensor->offset, layout.size, bound_.registers[stage.length]) ? kRight
                                                                                                            : kSuspect;
  }

  void issue(Index first, Index end, TimedWork* timed) {
    const DeviceQueue& queue = *sequence_.queue_;
    const Index* registers = bound_.registers.data();
    std::vector<DeviceRegion> own(sequence_.most_operands_ + 2);
    queue.without_gil([&] {
      Session session(*queue.submitter, timed, &has_written);
      if (first == 0) send_small_things(session);
      for (Index number = first; number < end; ++number) {
        const Stage& stage = is_.stages[number];
        if (number > 0 || is_a_write(stage)) session.begin_stage(number, is_a_write(stage));
        DeviceRegion* next = own.data();
        for (const auto& [slot, offset] : stage.operands) {
          *next++ = {slots_[slot].buffer, slots_[slot].offset + registers[offset]};
        }
        *next++ = scratch_;
        *next = {status_region_.buffer, status_region_.offset + kStatusBytes * number};
        for (const DeviceStep& step : is_.calls[stage.call].steps) {
          step.issue(session, registers, sequence_.kernels_.data(), own.data());
        }
      }
      session.submit();
    });
  }

  void send_small_things(Session& session) const {
    for (const Upload& upload : uploads_) {
      const void* data = upload.host ? static_cast<const void*>(upload.host->data) : &sources_[upload.slot].bits;
      const Index size = size_of(upload);
      if (size && !upload.is_repeat) session.open().write({slots_[upload.slot].buffer, upload.start, size}, data);
    }
    static const std::vector<char> zeros(kMostWrittenBytes);
    const auto [status, offset] = status_region_;
    for (Index start = 0; start < status_bytes(); start += kMostWrittenBytes) {
      session.open().write({status, offset + start, std::min(kMostWrittenBytes, status_bytes() - start)}, zeros.data());
    }
  }

  void make_other_copies_stale() const {
    std::vector<nb::object> stale;  // Freeing a device's copy runs Python, so that waits until the end.
    for (Index slot : sequence_.written_) {
      Storage& storage = *sources_[slot].tensor->storage;
      storage.host.reset();
      storage.only_form.reset();
      storage.start_new_version();
      stale.push_back(std::exchange(storage.credit, nb::none()));
      if (PyDict_Size(storage.copies.ptr()) == 1) continue;
      nb::dict only;
      only[is_.device] = copy_on(storage, is_.device);
      stale.push_back(std::exchange(storage.copies, only));
    }
  }

  DeviceSequence& sequence_;
  const Description& is_;
  const Bound& bound_;
  const std::span<const Argument> sources_;
  nb::object replays_, moment_, arena_, status_, reports_;
  std::vector<DeviceRegion> slots_;
  std::vector<nb::object> blocks_, results_, doubtful_blocks_;
  std::vector<std::uint64_t> versions_;
  std::vector<Upload> uploads_;
  std::vector<Verdict> verdicts_;  // for each stage, if any reports
  DeviceRegion scratch_ = {}, status_region_ = {};
};

DeviceSequence::DeviceSequence(Description description)
    : is_(std::move(description)),
      leaves_as_(is_.buffer_bytes.size(), -1),
      first_use_(leaves_as_),
      last_use_(leaves_as_) {
  for (std::size_t result = 0; result < is_.results.size(); ++result) {
    leaves_as_.at(is_.results[result].place.slot - is_.source_count) = result;
  }
  for (Index number = 0; number < std::ssize(is_.stages); ++number) {
    const Stage& stage = is_.stages[number];
    for (const Place& place : stage.operands) {
      const Index buffer = place.slot - is_.source_count;
      if (buffer < 0) continue;
      last_use_.at(buffer) = number;
      if (first_use_[buffer] < 0) first_use_[buffer] = number;
    }
    const Index output = stage.operands.back().slot;
    if (output < is_.source_count && !written_.contains(output)) written_.push_back(output);
    most_operands_ = std::max(most_operands_, stage.operands.size());
    reports_ |= is_.calls.at(stage.call).reports;
  }
}

void DeviceSequence::load(DeviceQueue queue, std::vector<DeviceKernel> kernels) {
  if (queue_) return;  // Another thread was first, and may be using them.
  kernels_ = std::move(kernels);
  queue_ = std::move(queue);
}

std::shared_ptr<const DeviceSequence::Bound> DeviceSequence::bind(std::span<const Argument> sources,
                                                                  const Sizes& more_sizes) {
  const Sequence::CallSizes sizes = Sequence::sizes_of(sources, is_.varying, more_sizes);
  if (latest_ && latest_->sizes == sizes) return latest_;
  for (const auto& [variable, low, high] : is_.ranges) {
    if (sizes[variable] < low || sizes[variable] > high) return nullptr;
  }
  auto bound = std::make_shared<Bound>(sizes);
  Registers& registers = bound->registers;
  if (!is_.formulas.evaluate(sizes, registers)) return nullptr;

  const auto room_for = [&](Index bytes) { return round_up(std::max<Index>(1, registers[bytes]), kWindowAlignment); };
  Arena arena;
  std::vector<Index>& starts = bound->starts;
  std::vector<bool> is_alive(is_.buffer_bytes.size());
  starts.resize(is_alive.size());
  for (Index number = 0; number < std::ssize(is_.stages); ++number) {
    for (const bool takes : {true, false}) {
      for (const Place& place : is_.stages[number].operands) {
        const Index buffer = place.slot - is_.source_count;
        if (buffer < 0 || leaves_as_[buffer] >= 0 || is_alive[buffer] == takes) continue;
        if ((takes ? first_use_ : last_use_)[buffer] != number) continue;
        is_alive[buffer] = takes;
        if (takes) starts[buffer] = arena.take(room_for(is_.buffer_bytes[buffer]));
        if (!takes) arena.give_back(starts[buffer], room_for(is_.buffer_bytes[buffer]));
      }
    }
  }
  bound->arena_bytes = bound->scratch_start = arena.size();
  for (const Call& call : is_.calls) {
    // Even empty temporaries are bound, so they have some room.
    if (call.scratch_bytes < 0) continue;
    bound->arena_bytes = std::max(bound->arena_bytes, arena.size() + room_for(call.scratch_bytes));
  }
  for (const Sequence::Result& result : is_.results) {
    bound->layouts.push_back(Sequence::layout_of(result, registers, sources));
    if (!bound->layouts.back()) return nullptr;
  }
  return latest_ = bound;
}

DeviceSequence::Failure DeviceSequence::run(Launcher& launcher, const std::shared_ptr<const Bound>& bound,
                                            std::span<const Argument> sources, nb::object* results, bool is_eager) {
  static const Name kFailure("failure"), kQueued("queued"), kTimed("timed"), kRetryable("retryable"),
      kAbandon("abandon");
  if (!queue_ || !nb::getattr(is_.device, kFailure).is_none()) return {Failure::kDriver};
  std::optional<Locked> writing;
  if (!written_.empty()) writing.emplace(launcher);
  Run run(*this, launcher, *bound, sources);
  for (Index slot = 0; slot < is_.source_count; ++slot) {
    if (!run.take_source(slot)) return {Failure::kElsewhere, slot};
  }
  Ticks expected = 0;
  for (const Stage& stage : is_.stages) expected += expected_ticks(*bound, is_.calls[stage.call]);
  std::optional<QueuedWork> timed;
  if (is_due_for_timing(launcher, expected, is_eager)) timed.emplace(*queue_);
  activity.begin();
  try {
    run.allocate();
    run.submit(timed ? &timed->timed : nullptr);
  } catch (nb::python_error& error) {
    activity.end();
    if (!error.matches(nb::getattr(run.replays(), kRetryable))) throw;
    if (run.has_written) call_method(run.replays(), kAbandon, {is_.device.ptr(), error.value().ptr()});
    return {Failure::kDriver};
  }
  activity.end();
  if (run.has_raced()) return {Failure::kChanged};
  run.keep_uploads();

  for (Index slot : is_.weights) {
    if (sources[slot].tensor && !written_.contains(slot)) ++sources[slot].tensor->storage->uses;
  }
  for (std::size_t at = 0; at < is_.results.size(); ++at) {
    const auto [slot, offset] = is_.results[at].place;
    const Index buffer = slot - is_.source_count;
    results[at] = launcher.wrap(run.storage_of(at, bound->registers[is_.buffer_bytes[buffer]]), bound->layouts[at],
                                bound->registers[offset],
                                is_.calls[is_.stages[first_use_[buffer]].call].launch->backend, timed ? 0 : expected);
  }
  if (timed) {
    nb::list made;
    for (std::size_t at = 0; at < is_.results.size(); ++at) made.append(results[at]);
    const nb::object work = nb::cast(std::move(*timed));
    const nb::object sample = nb::cast(Sample{shared_from_this(), bound, work});
    call_method(run.replays(), kTimed, {launcher.self.ptr(), is_.device.ptr(), work.ptr(), sample.ptr(), made.ptr()});
  } else {
    for (const Stage& stage : is_.stages) {
      add_to_profile(launcher, *bound, stage.call, expected_ticks(*bound, is_.calls[stage.call]));
    }
  }
  call_method(run.replays(), kQueued,
              {is_.device.ptr(), nb::float_(expected / queue_->ticks_per_second).ptr(), is_.demand.ptr()});
  return {};
}

Ticks DeviceSequence::expected_ticks(const Bound& bound, const Call& call) const {
  const double work = 1.0 + bound.registers[call.flops] + bound.registers[call.bytes];
  return call.sampled_ticks ? std::max<Ticks>(1, call.sampled_ticks * (work / call.sampled_work)) : 0;
}

// Timing costs the host more than a launch does. So after the first few runs, only some are timed: enough to follow a
// change, and all that are long.
bool DeviceSequence::is_due_for_timing(const Launcher& launcher, Ticks expected, bool is_eager) {
  constexpr std::uint64_t kFirstRuns = 3, kMostUntimedRuns = 63;
  constexpr double kMostUntimedSeconds = 0.01;
  const std::uint64_t resets = launcher.launches->rows.resets;
  if (std::exchange(profile_resets_, resets) != resets) runs_ = 0;
  untimed_ticks_ += expected;
  const bool is_due = !expected || (is_eager && launcher.times_every_op) || ++runs_ <= kFirstRuns ||
                      ++untimed_runs_ > kMostUntimedRuns ||
                      untimed_ticks_ > kMostUntimedSeconds * queue_->ticks_per_second;
  if (is_due) untimed_ticks_ = untimed_runs_ = 0;
  return is_due;
}

void DeviceSequence::record(Launcher& launcher, const Bound& bound, const QueuedWork& work, Ticks start) {
  const std::vector<Ticks> ticks = work.ticks_by_stage(is_.stages.size());
  for (std::size_t number = 0; number < ticks.size(); start += ticks[number++]) {
    const Index at = is_.stages[number].call;
    Call& call = is_.calls[at];
    call.sampled_ticks = ticks[number];
    call.sampled_work = 1.0 + bound.registers[call.flops] + bound.registers[call.bytes];
    add_to_profile(launcher, bound, at, ticks[number]);
    if (launcher.profiling) launcher.launches->timeline.add(bound.rows[at]->id, start, ticks[number]);
  }
}

void DeviceSequence::add_to_profile(Launcher& launcher, const Bound& bound, Index at, Ticks ticks) const {
  const Call& call = is_.calls[at];
  const double flops = bound.registers[call.flops], bytes = bound.registers[call.bytes];
  launcher.busy_ticks += ticks;
  if (Launch& launch = *call.launch; launch.flops == flops && launch.bytes == bytes) {
    launch.fastest = launch.calls++ == 0 ? ticks : std::min(launch.fastest, ticks);
  }
  if (!launcher.profiling) return;
  ProfileRows& rows = launcher.launches->rows;
  if (std::exchange(bound.profile_resets, rows.resets) != rows.resets) bound.rows.clear();
  bound.rows.resize(is_.calls.size());
  if (!bound.rows[at]) {
    Sizes shapes;
    for (Index number : call.shapes) shapes.push_back(bound.registers[number]);
    ProfileRows::Row& row = rows.find(call.profile_kind, shapes);
    if (!row.reason) row.reason = call.reason;
    bound.rows[at] = row.tally;
  }
  bound.rows[at]->add(ticks, flops, bytes);
}

Index DeviceSequence::residence_of(const Argument& source) const {
  if (!source.tensor || !copy_on(*source.tensor->storage, is_.device)) return 0;
  return source.tensor->storage->is_on_host() ? 1 : 2;
}

}  // namespace shunter
