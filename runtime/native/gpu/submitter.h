// Work for a GPU's queue, given straight to its driver. Python opens the device, allocates and builds kernels. It hands
// over their handles and the addresses of the driver's functions, so that no SDK is needed to build this.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <utility>
#include <vector>

#include "kernels/table.h"

namespace shunter {

// As in shaders/common: what every kernel is given, and what a fused one has besides.
constexpr int kBuffers = 4, kWords = 32, kMoreBuffers = 8, kMoreWords = 88;
constexpr Index kWindowAlignment = 256;
constexpr Index kMostWrittenBytes = 64 << 10;  // that a submission carries itself
constexpr std::size_t kMostLaps = 255;         // in one submission

using DriverHandle = std::uint64_t;

struct DriverError {
  const char* function;  // null if the process is exiting
  int code;
};

struct DeviceBuffer {
  DriverHandle handle;
  Index start = 0;                      // of our part of it
  std::uint64_t used = 0, written = 0;  // by which submission last, where copies have queues of their own
};

struct DeviceKernel {
  enum Kind { kPlain, kFused, kGemm };
  Kind kind;
  DriverHandle handle;
  Index threads;
};

// The part of a buffer that a kernel may touch.
struct Window {
  DeviceBuffer* buffer;
  Index offset, size;
};

struct Dispatch {
  DeviceKernel kernel;
  Index groups;
  Window windows[kBuffers + kMoreBuffers];
  std::int32_t words[kWords + kMoreWords];

  bool is_fused() const { return kernel.kind == DeviceKernel::kFused; }
  int window_count() const { return is_fused() ? kBuffers + kMoreBuffers : kBuffers; }
};

// A submission that the device times. Any thread may ask.
class Timer {
 public:
  virtual ~Timer() = default;

  // Whether it has ended. With `waits`, it may take a while to say.
  bool has_ended(bool waits) {
    std::unique_lock lock(mutex_, std::defer_lock);
    if (waits) lock.lock();
    return (waits || lock.try_lock()) && (has_ended_ = has_ended_ || collect(waits));
  }

  std::vector<double> lap_seconds;  // once it has ended

 private:
  virtual bool collect(bool waits) = 0;

  std::mutex mutex_;
  bool has_ended_ = false;
};

// One of a driver's functions, which keeps its name for errors.
template <class Signature>
struct DriverFunction;
template <class Result, class... Arguments>
struct DriverFunction<Result(Arguments...)> {
  const char* name;
  void* address = nullptr;

  Result unchecked(Arguments... arguments) const {
    return reinterpret_cast<Result (*)(Arguments...)>(address)(arguments...);
  }
  void operator()(Arguments... arguments) const {
    if constexpr (std::is_void_v<Result>) {
      unchecked(arguments...);
    } else if (const int code = unchecked(arguments...)) {
      throw DriverError{name, code};
    }
  }
};

// Its work runs in the order given, each piece seeing what the last one wrote. Methods throw DriverError.
class Submitter {
 public:
  // Given a function's name and its address so far, it gives the address to use.
  using Finder = std::function<void*(const char*, void*)>;

  virtual ~Submitter() = default;
  virtual void link(const Finder& find) = 0;

  // A submission, under `mutex`.
  virtual void begin(bool is_timed) = 0;
  virtual void launch(const Dispatch& dispatch) = 0;
  // `data` has been read on return. The window is aligned, and has room up to the next multiple of four.
  virtual void write(const Window& target, const void* data) = 0;
  virtual void lap() = 0;  // in a timed one, after some work
  virtual std::shared_ptr<Timer> end() = 0;
  // After an error. Gives whether what was launched will still run.
  virtual bool abandon() noexcept = 0;

  // Waits for all that was submitted. It takes `mutex` itself, and only briefly.
  virtual void finish() = 0;

  std::mutex mutex;
  std::thread::id only_thread;  // once the process is exiting, when drivers are torn down

 protected:
  template <class... Functions>
  static void link_each(const Finder& find, Functions&... functions) {
    ((functions.address = find(functions.name, functions.address)), ...);
  }
};

}  // namespace shunter
