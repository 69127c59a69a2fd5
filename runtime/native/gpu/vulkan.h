// A Vulkan queue. Each submission is one command buffer, whose parts are used again once it is done.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <deque>
#include <optional>

#include "gpu/submitter.h"

namespace shunter {

class VulkanSubmitter : public Submitter, public std::enable_shared_from_this<VulkanSubmitter> {
 public:
  // For plain kernels, and for fused ones.
  struct Layout {
    DriverHandle pipeline_layout, update_template;
  };
  struct Setup {
    DriverHandle device, queue;
    DriverHandle more_words;  // a uniform buffer
    std::array<Layout, 2> layouts;
    int timestamp_bits;
    double timestamp_seconds;
    // A command buffer, a fence, and a pool of kMostLaps + 1 timestamps or else 0. Nothing, if memory is short and
    // the argument says that one may be done without.
    std::function<std::optional<std::array<DriverHandle, 3>>(bool)> new_batch;
    std::function<std::vector<DriverHandle>(bool, Index)> new_sets;  // fused or not, and how many
  };

  explicit VulkanSubmitter(Setup setup) : setup_(std::move(setup)) {
    unused_.push_back(new_batch(false));  // now, since a full device is emptied by submissions
  }

  void link(const Finder& find) override {
    link_each(find, reset_fences_, wait_for_fences_, begin_, end_, reset_, submit_, results_, barrier_, reset_queries_,
              timestamp_, bind_pipeline_, update_set_, bind_sets_, push_, dispatch_, update_buffer_, copy_buffer_);
  }

  void begin(bool is_timed) override {
    const struct {
      int type = 42;
      const void* next = nullptr;
      unsigned flags = 1;  // It is submitted once.
      const void* inheritance = nullptr;
    } info;
    batch_ = free_batch();
    try {
      reset_fences_(setup_.device, 1, &batch_->fence);
      begin_(batch_->commands, &info);
    } catch (const DriverError&) {
      abandon();
      throw;
    }
    sets_used_ = {};
    pipeline_ = 0;
    laps_ = 0;
    is_timed_ = is_timed;
    barrier(kWork, kReads | kWrites);
    is_after_barrier_ = true;
    if (!is_timed || !batch_->timestamps) return;
    reset_queries_(batch_->commands, batch_->timestamps, 0, kMostLaps + 1);
    timestamp_(batch_->commands, kLastStage, batch_->timestamps, 0);
  }

  void launch(const Dispatch& dispatch) override {
    constexpr std::size_t kFewestSets = 8;
    const bool is_fused = dispatch.is_fused();
    std::vector<DriverHandle>& sets = batch_->sets[is_fused];
    if (sets_used_[is_fused] == sets.size()) {
      const std::vector<DriverHandle> more = setup_.new_sets(is_fused, std::max(kFewestSets, sets.size()));
      sets.insert(sets.end(), more.begin(), more.end());
    }
    std::uint64_t bindings[kBuffers + kMoreBuffers + 1][3];  // each a VkDescriptorBufferInfo
    for (int at = 0; at < dispatch.window_count(); ++at) {
      const auto& [buffer, offset, size] = dispatch.windows[at];
      std::ranges::copy(std::array<std::uint64_t, 3>{buffer->handle, std::uint64_t(offset), std::uint64_t(size)},
                        bindings[at]);
    }
    if (is_fused) {
      std::ranges::copy(std::array<std::uint64_t, 3>{setup_.more_words, 0, 4 * kMoreWords}, std::end(bindings)[-1]);
      update_buffer_(in_order(), setup_.more_words, 0, 4 * kMoreWords, dispatch.words + kWords);
    }
    const DriverHandle commands = in_order(), set = sets[sets_used_[is_fused]++];
    const auto [layout, update_template] = setup_.layouts[is_fused];
    if (pipeline_ != dispatch.kernel.handle) bind_pipeline_(commands, kCompute, pipeline_ = dispatch.kernel.handle);
    update_set_(setup_.device, set, update_template, bindings);
    bind_sets_(commands, kCompute, layout, 0, 1, &set, 0, nullptr);
    push_(commands, layout, kComputeShader, 0, 4 * kWords, dispatch.words);
    dispatch_(commands, dispatch.groups, 1, 1);
  }

  void write(const Window& target, const void* data) override {
    std::vector<std::uint32_t> whole_words((target.size + 3) / 4);
    std::memcpy(whole_words.data(), data, target.size);
    update_buffer_(in_order(), target.buffer->handle, target.offset, 4 * whole_words.size(), whole_words.data());
  }

  void copy(const Window& source, const Window& target, bool is_for_host) {
    const Index region[] = {source.offset, target.offset, source.size};
    copy_buffer_(in_order(), source.buffer->handle, target.buffer->handle, 1, region);
    if (is_for_host) barrier(kHost, kHostReads);
  }

  void lap() override {
    ++laps_;
    if (batch_->timestamps) timestamp_(batch_->commands, kLastStage, batch_->timestamps, laps_);
  }

  std::shared_ptr<Timer> end() override {
    const struct {
      int type;
      const void* next;
      unsigned wait_count;
      const void *waits, *wait_stages;
      unsigned count;
      const DriverHandle* commands;
      unsigned signal_count;
      const void* signals;
    } info{4, nullptr, 0, nullptr, nullptr, 1, &batch_->commands, 0, nullptr};
    end_(batch_->commands);
    const auto submission = std::make_shared<Submission>(*this, *batch_, laps_);
    submit_(setup_.queue, 1, &info, batch_->fence);
    const bool has_timer = batch_->timestamps;
    pending_.push_back({submission, std::move(batch_)});
    // The wall clock tells the time only to one who sees the work end.
    if (is_timed_ && !has_timer) submission->wait();
    return is_timed_
               ? std::shared_ptr<Timer>(std::make_shared<Keeper>(shared_from_this(), submission), submission.get())
               : nullptr;
  }

  bool abandon() noexcept override {
    if (!batch_) return true;
    reset_.unchecked(batch_->commands, 0);
    unused_.push_back(std::move(batch_));
    return false;
  }

  void finish() override {
    std::vector<std::shared_ptr<Submission>> all;
    {
      const std::lock_guard lock(mutex);
      for (const auto& [submission, batch] : pending_) all.push_back(submission);
    }
    for (const auto& submission : all) submission->wait();
  }

 private:
  static constexpr std::size_t kMostPending = 256;
  static constexpr unsigned kCompute = 1, kComputeShader = 0x20;
  // Stages. A timestamp at the last waits for all earlier work, so time spent in line is not counted.
  static constexpr unsigned kWork = 0x800 | 0x1000, kLastStage = 0x2000, kHost = 0x4000;
  // Kinds of access: by shaders and transfers, and by the host.
  static constexpr unsigned kReads = 0x8 | 0x20 | 0x800, kWrites = 0x40 | 0x1000, kHostReads = 0x2000;

  struct Batch {
    DriverHandle commands, fence, timestamps;
    std::array<std::vector<DriverHandle>, 2> sets = {};
  };

  // Once it has ended it leaves the batch alone, so any thread may ask while the batch is used again.
  class Submission : public Timer {
   public:
    Submission(const VulkanSubmitter& owner, const Batch& batch, unsigned laps)
        : owner_(owner), fence_(batch.fence), timestamps_(batch.timestamps), laps_(laps) {}

    void wait() {
      while (!has_ended(true)) {
      }
    }

   private:
    // Not being ready to answer, or lacking the memory to, does the work no harm.
    static bool has_answer(const char* function, int code) {
      constexpr int kOutOfDeviceMemory = -2;
      if (code < kOutOfDeviceMemory) throw DriverError{function, code};
      return !code;
    }

    bool collect(bool waits) override {
      constexpr std::uint64_t kWaitNanoseconds = 100'000'000, kAs64Bits = 1;
      const Setup& setup = owner_.setup_;
      const int code = owner_.wait_for_fences_.unchecked(setup.device, 1, &fence_, true, waits ? kWaitNanoseconds : 0);
      if (!has_answer(owner_.wait_for_fences_.name, code)) return false;
      if (!laps_) return true;
      const std::chrono::duration<double> wall = std::chrono::steady_clock::now() - started_;
      lap_seconds.assign(laps_, wall.count() / laps_);
      std::uint64_t stamps[kMostLaps + 1];
      if (timestamps_ &&
          has_answer(owner_.results_.name, owner_.results_.unchecked(setup.device, timestamps_, 0, laps_ + 1,
                                                                     sizeof stamps, stamps, 8, kAs64Bits))) {
        const std::uint64_t mask = UINT64_MAX >> (64 - setup.timestamp_bits);
        for (unsigned lap = 0; lap < laps_; ++lap) {
          lap_seconds[lap] = ((stamps[lap + 1] - stamps[lap]) & mask) * setup.timestamp_seconds;
        }
      }
      return true;
    }

    const VulkanSubmitter& owner_;
    const DriverHandle fence_, timestamps_;
    const unsigned laps_;
    const std::chrono::steady_clock::time_point started_ = std::chrono::steady_clock::now();
  };
  using Keeper = std::pair<std::shared_ptr<VulkanSubmitter>, std::shared_ptr<Submission>>;

  std::unique_ptr<Batch> new_batch(bool is_optional) const {
    const auto handles = setup_.new_batch(is_optional);
    return handles ? std::make_unique<Batch>(Batch{(*handles)[0], (*handles)[1], (*handles)[2]}) : nullptr;
  }

  std::unique_ptr<Batch> free_batch() {
    std::unique_ptr<Batch> batch;
    if (!unused_.empty()) {
      batch = std::move(unused_.back());
      unused_.pop_back();
      return batch;
    }
    Submission& oldest = *pending_.front().first;
    if (pending_.size() < kMostPending && !oldest.has_ended(false) && (batch = new_batch(true))) return batch;
    oldest.wait();
    batch = std::move(pending_.front().second);
    pending_.pop_front();
    return batch;
  }

  // What follows waits for all that came before, earlier submissions too, and sees what it wrote.
  void barrier(unsigned stages, unsigned access) const {
    const struct {
      int type;
      const void* next;
      unsigned before, after;
    } memory{46, nullptr, kWrites, access};
    barrier_(batch_->commands, kWork, stages, 0, 1, &memory, 0, nullptr, 0, nullptr);
  }

  // The command buffer, for a command that comes after all others.
  DriverHandle in_order() {
    if (!std::exchange(is_after_barrier_, false)) barrier(kWork, kReads | kWrites);
    return batch_->commands;
  }

  using H = DriverHandle;
  using U = unsigned;
  using Data = const void*;
  DriverFunction<int(H, U, const H*)> reset_fences_{"vkResetFences"};
  DriverFunction<int(H, U, const H*, U, std::uint64_t)> wait_for_fences_{"vkWaitForFences"};
  DriverFunction<int(H, Data)> begin_{"vkBeginCommandBuffer"};
  DriverFunction<int(H)> end_{"vkEndCommandBuffer"};
  DriverFunction<int(H, U)> reset_{"vkResetCommandBuffer"};
  DriverFunction<int(H, U, Data, H)> submit_{"vkQueueSubmit"};
  DriverFunction<int(H, H, U, U, std::size_t, void*, Index, U)> results_{"vkGetQueryPoolResults"};
  DriverFunction<void(H, U, U, U, U, Data, U, Data, U, Data)> barrier_{"vkCmdPipelineBarrier"};
  DriverFunction<void(H, H, U, U)> reset_queries_{"vkCmdResetQueryPool"};
  DriverFunction<void(H, U, H, U)> timestamp_{"vkCmdWriteTimestamp"};
  DriverFunction<void(H, U, H)> bind_pipeline_{"vkCmdBindPipeline"};
  DriverFunction<void(H, H, H, Data)> update_set_{"vkUpdateDescriptorSetWithTemplate"};
  DriverFunction<void(H, U, H, U, U, const H*, U, Data)> bind_sets_{"vkCmdBindDescriptorSets"};
  DriverFunction<void(H, H, U, U, U, Data)> push_{"vkCmdPushConstants"};
  DriverFunction<void(H, U, U, U)> dispatch_{"vkCmdDispatch"};
  DriverFunction<void(H, H, Index, Index, Data)> update_buffer_{"vkCmdUpdateBuffer"};
  DriverFunction<void(H, H, H, U, Data)> copy_buffer_{"vkCmdCopyBuffer"};

  const Setup setup_;
  std::vector<std::unique_ptr<Batch>> unused_;
  std::deque<std::pair<std::shared_ptr<Submission>, std::unique_ptr<Batch>>> pending_;  // oldest first
  // Of the submission that is being recorded.
  std::unique_ptr<Batch> batch_;
  std::array<std::size_t, 2> sets_used_ = {};
  DriverHandle pipeline_ = 0;
  unsigned laps_ = 0;
  bool is_timed_ = false, is_after_barrier_ = false;
};

}  // namespace shunter
