// Whether a run should end early. Kernels ask between blocks of work, from any of their threads.
#pragma once

#include <atomic>
#include <chrono>
#include <ctime>
#include <thread>

namespace shunter {

class Stop {
 public:
  static constexpr std::chrono::milliseconds kPollInterval{100};

  Stop() = default;
  // It stops once `flag` is set, or `poll` says so. Only the thread that made it calls `poll`, and seldom.
  Stop(const std::atomic<bool>* flag, bool (*poll)(void*), void* context)
      : flag_(flag), poll_(poll), context_(context) {
    if (!poll_) return;
    owner_ = std::this_thread::get_id();
    next_poll_ = now() + kPollInterval;
  }

  explicit operator bool() const {
    if (poll_ && std::this_thread::get_id() == owner_) poll_if_due();
    return polled_.load(std::memory_order_relaxed) || (flag_ && flag_->load(std::memory_order_relaxed));
  }
  bool was_polled_to_stop() const { return polled_; }

 private:
  // An exact clock would show in a call of a few microseconds.
  static std::chrono::nanoseconds now() {
#if defined(CLOCK_MONOTONIC_COARSE)
    timespec time;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
    return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
#else
    return std::chrono::steady_clock::now().time_since_epoch();
#endif
  }

  void poll_if_due() const {
    if (polled_ || now() < next_poll_) return;
    polled_ = poll_(context_);
    next_poll_ = now() + kPollInterval;
  }

  const std::atomic<bool>* flag_ = nullptr;
  bool (*poll_)(void*) = nullptr;
  void* context_ = nullptr;
  std::thread::id owner_;
  mutable std::chrono::nanoseconds next_poll_{};
  mutable std::atomic<bool> polled_ = false;
};

}  // namespace shunter
