// An OpenCL queue that runs in order, and times its work.
#pragma once

#include <chrono>

#include "gpu/submitter.h"

namespace shunter {

class OpenclSubmitter : public Submitter, public std::enable_shared_from_this<OpenclSubmitter> {
 public:
  OpenclSubmitter(DriverHandle context, DriverHandle queue) : context_(context), queue_(queue) {}

  void link(const Finder& find) override {
    link_each(find, set_argument_, launch_, flush_, finish_, create_buffer_, copy_, release_buffer_, event_info_,
              profile_, wait_, release_event_);
  }

  void begin(bool is_timed) override {
    if (is_timed) timer_ = std::make_shared<Events>(shared_from_this());
  }

  void launch(const Dispatch& dispatch) override {
    const DriverHandle kernel = dispatch.kernel.handle;
    unsigned argument = 0;
    for (const auto& [buffer, offset, size] : std::span(dispatch.windows, dispatch.window_count())) {
      set_argument_(kernel, argument++, sizeof buffer->handle, &buffer->handle);
      set_argument_(kernel, argument++, sizeof offset, &offset);
    }
    set_argument_(kernel, argument++, 4 * kWords, dispatch.words);
    if (dispatch.is_fused()) set_argument_(kernel, argument, 4 * kMoreWords, dispatch.words + kWords);
    const std::size_t group = dispatch.kernel.threads, all = group * dispatch.groups;
    DriverHandle event;
    launch_(queue_, kernel, 1, nullptr, &all, &group, 0, nullptr, timer_ ? &event : nullptr);
    if (timer_) timer_->events.push_back(event);
  }

  // A write from the host would either wait for the queue or need `data` later. The queue keeps this copy of it.
  void write(const Window& target, const void* data) override {
    constexpr std::uint64_t kReadOnlyCopy = 1 << 2 | 1 << 5;
    int code = 0;
    const DriverHandle copy = create_buffer_.unchecked(context_, kReadOnlyCopy, target.size, data, &code);
    if (code) throw DriverError{create_buffer_.name, code};
    DriverHandle event;
    code = copy_.unchecked(queue_, copy, target.buffer->handle, 0, target.offset, target.size, 0, nullptr,
                           timer_ ? &event : nullptr);
    release_buffer_.unchecked(copy);
    if (code) throw DriverError{copy_.name, code};
    if (timer_) timer_->events.push_back(event);
  }

  void lap() override { timer_->lap_ends.push_back(timer_->events.size()); }

  std::shared_ptr<Timer> end() override {
    flush_(queue_);
    return std::move(timer_);
  }

  bool abandon() noexcept override {
    timer_.reset();
    return true;
  }

  // Not waiting does no harm: OpenCL keeps a released buffer until the work on it is done.
  void finish() override {
    if (const int code = finish_.unchecked(queue_); code && !is_shortage(code)) throw DriverError{finish_.name, code};
  }

 private:
  static bool is_shortage(int code) { return code == -5 || code == -6; }

  // A driver that lacks the memory to answer has not lost the work. Only the work's own status says that.
  class Events : public Timer {
   public:
    explicit Events(std::shared_ptr<OpenclSubmitter> owner) : owner_(std::move(owner)) {}
    ~Events() override {
      for (DriverHandle event : events) owner_->release_event_.unchecked(event);
    }

    std::vector<DriverHandle> events;
    std::vector<std::size_t> lap_ends;

   private:
    bool collect(bool waits) override {
      constexpr unsigned kStatus = 0x11D3, kStart = 0x1282, kEnd = 0x1283;
      constexpr int kMostUnanswered = 5000;
      if (waits && owner_->wait_.unchecked(1, &events.back()))
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      int status = 0;
      if (const int code = owner_->event_info_.unchecked(events.back(), kStatus, sizeof status, &status, nullptr)) {
        if (is_shortage(code) && (unanswered_ += waits) < kMostUnanswered) return false;
        throw DriverError{"queued work", code};
      }
      if (status < 0) throw DriverError{"queued work", status};
      if (status > 0) return false;
      std::size_t first = 0;
      for (std::size_t end : lap_ends) {
        std::uint64_t from = 0, to = 0;
        const bool is_known = !owner_->profile_.unchecked(events[first], kStart, sizeof from, &from, nullptr) &&
                              !owner_->profile_.unchecked(events[end - 1], kEnd, sizeof to, &to, nullptr);
        lap_seconds.push_back(is_known && to > from ? (to - from) / 1e9 : 0);
        first = end;
      }
      return true;
    }

    const std::shared_ptr<OpenclSubmitter> owner_;
    int unanswered_ = 0;
  };

  using H = DriverHandle;
  using U = unsigned;
  using Size = std::size_t;
  DriverFunction<int(H, U, Size, const void*)> set_argument_{"clSetKernelArg"};
  DriverFunction<int(H, H, U, const Size*, const Size*, const Size*, U, const H*, H*)> launch_{
      "clEnqueueNDRangeKernel"};
  DriverFunction<H(H, std::uint64_t, Size, const void*, int*)> create_buffer_{"clCreateBuffer"};
  DriverFunction<int(H, H, H, Size, Size, Size, U, const H*, H*)> copy_{"clEnqueueCopyBuffer"};
  DriverFunction<int(H, U, Size, void*, Size*)> event_info_{"clGetEventInfo"}, profile_{"clGetEventProfilingInfo"};
  DriverFunction<int(U, const H*)> wait_{"clWaitForEvents"};
  DriverFunction<int(H)> flush_{"clFlush"}, finish_{"clFinish"}, release_buffer_{"clReleaseMemObject"},
      release_event_{"clReleaseEvent"};

  const DriverHandle context_, queue_;
  std::shared_ptr<Events> timer_;
};

}  // namespace shunter
