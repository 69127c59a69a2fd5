// A CUDA stream, through the driver's API and cuBLAS. Handles are pointers, which pass as 64-bit integers do.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>

#include "gpu/submitter.h"

namespace shunter {

class CudaSubmitter : public Submitter, public std::enable_shared_from_this<CudaSubmitter> {
 public:
  CudaSubmitter(DriverHandle context, DriverHandle stream) : context_(context), stream_(stream) {}

  void link(const Finder& find) override {
    link_each(find, get_context_, set_context_, exchange_capture_mode_, launch_, copy_in_, create_event_, record_,
              query_, wait_, elapsed_, stream_wait_, gemm_, gemm_batched_);
  }

  void begin(bool is_timed) override {
    current_.emplace(*this);
    try {
      if (is_timed) timer_ = std::make_shared<Events>(shared_from_this());
      if (is_timed) lap();
    } catch (const DriverError&) {
      current_.reset();
      throw;
    }
  }

  void launch(const Dispatch& dispatch) override {
    struct {
      DriverHandle addresses[kBuffers + kMoreBuffers];
      std::int32_t more_words[kMoreWords];  // With the addresses before them, they are the struct More.
    } arguments;
    for (int at = 0; at < dispatch.window_count(); ++at) {
      const Window& window = dispatch.windows[at];
      arguments.addresses[at] = window.buffer->handle + window.offset;
      window.buffer->used = submitted_ + 1;
      if (at == 2 || at == 3) window.buffer->written = submitted_ + 1;
    }
    if (dispatch.kernel.kind == DeviceKernel::kGemm) return multiply(dispatch, arguments.addresses);
    if (dispatch.is_fused()) std::memcpy(arguments.more_words, dispatch.words + kWords, sizeof arguments.more_words);
    const DriverHandle* address = arguments.addresses;
    const void* pointers[] = {address, address + 1, address + 2, address + 3, dispatch.words, address + kBuffers};
    launch_(dispatch.kernel.handle, dispatch.groups, 1, 1, dispatch.kernel.threads, 1, 1, 0, stream_, pointers,
            nullptr);
  }

  // The driver takes a copy of so little pageable memory, and waits for nothing.
  void write(const Window& target, const void* data) override {
    target.buffer->used = target.buffer->written = submitted_ + 1;
    copy_in_(target.buffer->handle + target.offset, data, target.size, stream_);
  }

  void lap() override {
    timer_->marks.push_back(spare_event());
    record_(timer_->marks.back(), stream_);
  }

  std::shared_ptr<Timer> end() override {
    mark_end();
    current_.reset();
    return std::move(timer_);
  }

  bool abandon() noexcept override {
    try {
      mark_end();
    } catch (const DriverError&) {  // The first error says more.
    }
    timer_.reset();
    current_.reset();
    return true;
  }

  void finish() override {
    const Current current(*this);
    if (const DriverHandle event = end_of(UINT64_MAX)) wait_(event);
  }

  // Has another stream wait for that submission, or for the last.
  void order(DriverHandle stream, std::uint64_t submission) {
    const Current current(*this);
    if (const DriverHandle event = end_of(submission)) stream_wait_(stream, event, 0);
  }

  bool has_finished(std::uint64_t submission) {
    const Current current(*this);
    const DriverHandle event = end_of(submission);
    return !event || has_happened(event);
  }

 private:
  static constexpr int kNotReady = 600, kRelaxedCapture = 2, kWithoutTiming = 2;

  // The thread has our context meanwhile. And it may wait or allocate while another library captures a graph.
  class Current {
   public:
    explicit Current(const CudaSubmitter& owner) : owner_(owner) {
      owner.get_context_(&previous_);
      if (previous_ != owner.context_) owner.set_context_(owner.context_);
      owner.exchange_capture_mode_.unchecked(&mode_);
    }
    Current(const Current&) = delete;
    ~Current() {
      owner_.exchange_capture_mode_.unchecked(&mode_);
      if (previous_ != owner_.context_) owner_.set_context_.unchecked(previous_);
    }

   private:
    const CudaSubmitter& owner_;
    DriverHandle previous_ = 0;
    int mode_ = kRelaxedCapture;
  };

  class Events : public Timer {
   public:
    explicit Events(std::shared_ptr<CudaSubmitter> owner) : owner_(std::move(owner)) {}
    ~Events() override {
      const std::lock_guard lock(owner_->spares_mutex_);
      owner_->spare_events_.insert(owner_->spare_events_.end(), marks.begin(), marks.end());
    }

    std::vector<DriverHandle> marks;

   private:
    bool collect(bool waits) override {
      const Current current(*owner_);
      if (waits) owner_->wait_(marks.back());
      if (!waits && !owner_->has_happened(marks.back())) return false;
      lap_seconds.resize(marks.size() - 1);
      for (std::size_t lap = 0; lap < lap_seconds.size(); ++lap) {
        float milliseconds = 0;
        owner_->elapsed_(&milliseconds, marks[lap], marks[lap + 1]);
        lap_seconds[lap] = milliseconds / 1e3;
      }
      return true;
    }

    const std::shared_ptr<CudaSubmitter> owner_;
  };

  // The words are those of shunter._backends.cuda.blas, and already in cuBLAS's column-major terms.
  void multiply(const Dispatch& dispatch, const DriverHandle* addresses) const {
    constexpr int kDouble = 1, kComputeSingle = 68, kComputeDouble = 70, kDefaultAlgorithm = -1;
    static constexpr float kSingles[] = {0, 1};
    static constexpr double kDoubles[] = {0, 1};
    struct Matrices {
      std::int32_t type, is_transposed, leading, stride_low, stride_high;
      long long stride() const { return static_cast<long long>(stride_high) << 32 | std::uint32_t(stride_low); }
    };
    struct {
      std::int32_t starts[kBuffers], batch, m, n, k, adds;
      Matrices a, b, c;
    } given;
    std::memcpy(&given, dispatch.words, sizeof given);
    const auto& [starts, batch, m, n, k, adds, a, b, c] = given;
    const DriverHandle handle = dispatch.kernel.handle, at_a = addresses[0] + starts[0],
                       at_b = addresses[1] + starts[1], at_c = addresses[3] + starts[3];
    const bool is_double = c.type == kDouble;
    const void* alpha = is_double ? static_cast<const void*>(kDoubles + 1) : kSingles + 1;
    const void* beta = is_double ? static_cast<const void*>(kDoubles + adds) : kSingles + adds;
    const int compute = is_double ? kComputeDouble : kComputeSingle;
    if (batch == 1) {
      gemm_(handle, a.is_transposed, b.is_transposed, m, n, k, alpha, at_a, a.type, a.leading, at_b, b.type, b.leading,
            beta, at_c, c.type, c.leading, compute, kDefaultAlgorithm);
    } else {
      gemm_batched_(handle, a.is_transposed, b.is_transposed, m, n, k, alpha, at_a, a.type, a.leading, a.stride(), at_b,
                    b.type, b.leading, b.stride(), beta, at_c, c.type, c.leading, c.stride(), batch, compute,
                    kDefaultAlgorithm);
    }
  }

  DriverHandle spare_event() {
    DriverHandle event = 0;
    if (const std::lock_guard lock(spares_mutex_); !spare_events_.empty()) {
      event = spare_events_.back();
      spare_events_.pop_back();
    }
    if (!event) create_event_(&event, 0);
    return event;
  }

  void mark_end() {
    DriverHandle& event = ends_[(submitted_ + 1) % ends_.size()];
    if (!event) create_event_(&event, kWithoutTiming);
    record_(event, stream_);
    ++submitted_;
  }

  // For a submission long ago, a later one's stands in. 0 if there was none.
  DriverHandle end_of(std::uint64_t submission) {
    const std::lock_guard lock(mutex);
    submission = std::min(submission, submitted_);
    if (submission && submitted_ - submission >= ends_.size()) submission = submitted_ - ends_.size() + 1;
    return submission ? ends_[submission % ends_.size()] : 0;
  }

  bool has_happened(DriverHandle event) const {
    const int code = query_.unchecked(event);
    if (code && code != kNotReady) throw DriverError{query_.name, code};
    return !code;
  }

  using H = DriverHandle;
  using U = unsigned;
  using Stride = long long;
  DriverFunction<int(H*)> get_context_{"cuCtxGetCurrent"};
  DriverFunction<int(H)> set_context_{"cuCtxSetCurrent"};
  DriverFunction<int(int*)> exchange_capture_mode_{"cuThreadExchangeStreamCaptureMode"};
  DriverFunction<int(H, U, U, U, U, U, U, U, H, const void**, void**)> launch_{"cuLaunchKernel"};
  DriverFunction<int(H, const void*, std::size_t, H)> copy_in_{"cuMemcpyHtoDAsync_v2"};
  DriverFunction<int(H*, U)> create_event_{"cuEventCreate"};
  DriverFunction<int(H, H)> record_{"cuEventRecord"};
  DriverFunction<int(H)> query_{"cuEventQuery"}, wait_{"cuEventSynchronize"};
  DriverFunction<int(float*, H, H)> elapsed_{"cuEventElapsedTime"};
  DriverFunction<int(H, H, U)> stream_wait_{"cuStreamWaitEvent"};
  DriverFunction<int(H, int, int, int, int, int, const void*, H, int, int, H, int, int, const void*, H, int, int, int,
                     int)>
      gemm_{"cublasGemmEx"};
  DriverFunction<int(H, int, int, int, int, int, const void*, H, int, int, Stride, H, int, int, Stride, const void*, H,
                     int, int, Stride, int, int, int)>
      gemm_batched_{"cublasGemmStridedBatchedEx"};

  const DriverHandle context_, stream_;
  std::optional<Current> current_;
  std::shared_ptr<Events> timer_;
  std::uint64_t submitted_ = 0;
  std::array<DriverHandle, 64> ends_ = {};  // an event after each of the latest submissions
  std::mutex spares_mutex_;
  std::vector<DriverHandle> spare_events_;
};

}  // namespace shunter
