#include "machine/thread_pool.h"

#include <pthread.h>
#include <signal.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

namespace shunter {
namespace {

constexpr int kMaxThreads = 1024;
// Long enough to bridge the Python between two ops, short enough that an idle process uses no CPU.
constexpr std::chrono::microseconds kSpinTime{250};

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Lets one thread wait for a condition on atomics: spinning at first, then asleep.
class Waiter {
 public:
  // With `stop`, it wakes now and then to ask that, which may have to be polled on this thread.
  template <class Condition>
  void wait_until(Condition holds, const Stop* stop = nullptr) {
    if (holds()) return;
    const auto give_up = std::chrono::steady_clock::now() + kSpinTime;
    do {
      for (int spin = 0; spin < 256; ++spin) {
        if (holds()) return;
        relax();
      }
      std::this_thread::yield();  // the thread that we wait for may need this core
    } while (std::chrono::steady_clock::now() < give_up);
    std::unique_lock lock(mutex_);
    asleep_ = true;
    while (stop && !wake_.wait_for(lock, Stop::kPollInterval, holds)) {
      lock.unlock();
      static_cast<void>(static_cast<bool>(*stop));
      lock.lock();
    }
    wake_.wait(lock, holds);
    asleep_ = false;
  }

  // Call after making the condition true.
  void notify() {
    if (!asleep_) return;
    {
      std::lock_guard lock(mutex_);
    }
    wake_.notify_one();
  }

 private:
  std::atomic<bool> asleep_ = false;
  std::mutex mutex_;
  std::condition_variable wake_;
};

class ThreadPool {
 public:
  void run(int threads, Index count, TaskFunction function, const void* closure, const Stop& cancelled) {
    // While another call has the pool, this one works alone, from its last task back.
    for (; is_taken_.exchange(true, std::memory_order_acquire); function(closure, --count, 0)) {
      if (count == 0 || cancelled) return;
    }
    threads = grow_to(threads);
    job_ = {function, closure, &cancelled, threads};
    for (int i = 0; i < threads; ++i) {
      stretches_[i].next.store(count * i / threads, std::memory_order_relaxed);
      stretches_[i].end = count * (i + 1) / threads;
    }
    gate_ = kOpen;
    for (int i = 1; i < threads; ++i) {
      ++workers_[i - 1]->invitations;
      workers_[i - 1]->waiter.notify();
    }
    work(0);
    // Only workers that came in are waited for, so one that is slow to wake costs nothing.
    gate_ -= kOpen;
    caller_.wait_until([&] { return gate_ == 0; }, &cancelled);
    is_taken_.store(false, std::memory_order_release);
  }

 private:
  static constexpr unsigned kOpen = 1u << 31;

  struct Job {
    TaskFunction function;
    const void* closure;
    const Stop* cancelled;
    int threads;
  };
  struct alignas(128) Stretch {
    std::atomic<Index> next;
    Index end;
  };
  struct alignas(128) Worker {
    std::atomic<unsigned> invitations = 0;
    Waiter waiter;
  };

  // Where the system refuses more threads, the work is shared among those there are.
  int grow_to(int threads) {
    while (static_cast<int>(workers_.size()) + 1 < std::min(threads, kMaxThreads)) {
      Worker& worker = *workers_.emplace_back(std::make_unique<Worker>());
      try {
        std::thread(&ThreadPool::serve, this, std::ref(worker), static_cast<int>(workers_.size())).detach();
      } catch (const std::system_error&) {
        workers_.pop_back();
        break;
      }
    }
    return std::min(threads, static_cast<int>(workers_.size()) + 1);
  }

  [[noreturn]] void serve(Worker& self, int id) {
    sigset_t interrupts;  // left to the threads that Python runs on
    sigemptyset(&interrupts);
    for (int number : {SIGINT, SIGTERM, SIGHUP, SIGALRM, SIGCHLD}) sigaddset(&interrupts, number);
    pthread_sigmask(SIG_BLOCK, &interrupts, nullptr);
    for (unsigned seen = 0;;) {
      self.waiter.wait_until([&] { return self.invitations != seen; });
      seen = self.invitations;
      if (!enter()) continue;
      if (id < job_.threads) work(id);  // a late worker may find a later, narrower job
      if (--gate_ == 0) caller_.notify();
    }
  }

  bool enter() {
    for (unsigned state = gate_; state & kOpen;) {
      if (gate_.compare_exchange_weak(state, state + 1)) return true;
    }
    return false;
  }

  void work(int id) {
    bool has_begun = false;  // Asking whether to stop costs a worker a cache miss, which its first task is spared.
    for (int offset = 0; offset < job_.threads; ++offset) {
      Stretch& stretch = stretches_[(id + offset) % job_.threads];
      while (stretch.next.load(std::memory_order_relaxed) < stretch.end) {
        if (std::exchange(has_begun, true) && *job_.cancelled) return;
        const Index task = stretch.next.fetch_add(1, std::memory_order_relaxed);
        if (task < stretch.end) job_.function(job_.closure, task, id);
      }
    }
  }

  std::atomic<bool> is_taken_ = false;  // no mutex, since a signal handler may call in on the thread that has it
  std::vector<std::unique_ptr<Worker>> workers_;
  Waiter caller_;
  Job job_{};
  alignas(128) std::atomic<unsigned> gate_ = 0;  // kOpen, plus the number of workers inside
  Stretch stretches_[kMaxThreads];
};

// Never destroyed, since its threads outlive static destructors. A forked child has none of them and starts anew.
ThreadPool* pool = [] {
  pthread_atfork(nullptr, nullptr, [] { pool = new ThreadPool; });
  return new ThreadPool;
}();

}  // namespace

void run_in_parallel(int threads, Index count, TaskFunction function, const void* closure, const Stop& cancelled) {
  if (threads > 1 && count > 1 && !cancelled) {
    return pool->run(static_cast<int>(std::min<Index>(threads, count)), count, function, closure, cancelled);
  }
  for (Index task = 0; task < count && !cancelled; ++task) function(closure, task, 0);
}

}  // namespace shunter
