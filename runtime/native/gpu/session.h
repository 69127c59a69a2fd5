// One caller's turn at a queue. Its work is one submission, unless that would be too long: a driver resets a card that
// has not finished one within seconds, and other programs wait meanwhile.
#pragma once

#include "gpu/submitter.h"

namespace shunter {

// The timed submissions of some stages of work.
struct TimedWork {
  struct Part {
    std::shared_ptr<Timer> timer;
    std::vector<Index> stages;  // of its laps
  };
  std::vector<Part> parts;
};

class Session {
 public:
  // `has_written` is set once work that `is_a_write` is sure to run. Without `timed`, nothing is timed.
  Session(Submitter& submitter, TimedWork* timed, bool* has_written = nullptr)
      : submitter_(submitter), lock_(submitter.mutex), timed_(timed), has_written_(has_written) {
    if (submitter.only_thread != std::thread::id() && submitter.only_thread != std::this_thread::get_id()) {
      throw DriverError{nullptr, 0};
    }
  }
  Session(const Session&) = delete;
  ~Session() {
    if (is_open_ && submitter_.abandon() && holds_a_write_) *has_written_ = true;
  }

  void begin_stage(Index number, bool is_a_write) {
    end_lap();
    if (laps_.size() == kMostLaps) submit();
    stage_ = number;
    is_a_write_ = is_a_write;
  }

  void launch(const Dispatch& dispatch, Index microseconds) {
    if (launches_ && (microseconds_ + microseconds > kLongestMicroseconds || launches_ == kMostLaunches)) submit();
    open().launch(dispatch);
    microseconds_ += microseconds;
    ++launches_;
    holds_a_write_ |= is_a_write_;
  }

  // The submitter, for work that is part of this stage.
  Submitter& open() {
    if (!is_open_) submitter_.begin(timed_ != nullptr);
    is_open_ = has_work_ = true;
    return submitter_;
  }

  void submit() {
    if (!is_open_) return;
    end_lap();
    std::shared_ptr<Timer> timer = submitter_.end();
    is_open_ = false;
    microseconds_ = launches_ = 0;
    if (holds_a_write_) *has_written_ = true;
    if (timed_) timed_->parts.push_back({std::move(timer), std::exchange(laps_, {})});
  }

  static constexpr Index kLongestMicroseconds = 100'000;

 private:
  static constexpr Index kMostLaunches = 1024;

  void end_lap() {
    if (!std::exchange(has_work_, false) || !timed_) return;
    submitter_.lap();
    laps_.push_back(stage_);
  }

  Submitter& submitter_;
  const std::lock_guard<std::mutex> lock_;
  TimedWork* const timed_;
  bool* const has_written_;
  std::vector<Index> laps_;
  Index stage_ = 0, microseconds_ = 0, launches_ = 0;
  bool is_open_ = false, has_work_ = false, is_a_write_ = false, holds_a_write_ = false;
};

}  // namespace shunter
