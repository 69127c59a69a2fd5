// The tasks write plain memory, so TSan reports any hand-over that the pool does not order.
#include <algorithm>
#include <chrono>
#include <thread>
#include <vector>

#include "check.h"
#include "machine/thread_pool.h"

namespace {

using namespace std::chrono_literals;
using shunter::Index;

const std::atomic<bool> kNeverCancelled = false;

template <class Task>
void run(int threads, Index count, const std::atomic<bool>& cancelled, const Task& task) {
  shunter::run_in_parallel(
      threads, count,
      [](const void* closure, Index number, int worker) { (*static_cast<const Task*>(closure))(number, worker); },
      &task, shunter::Stop(&cancelled, nullptr, nullptr));
}

void check_each_task_runs_once(int threads, Index count) {
  std::vector<int> runs(count), by_worker(threads);
  run(threads, count, kNeverCancelled, [&](Index number, int worker) {
    CHECK(worker >= 0 && worker < threads);
    ++runs[number];
    ++by_worker[worker];
    if (number % 16 == 0) std::this_thread::yield();
  });
  CHECK(std::count(runs.begin(), runs.end(), 1) == count);
  for (int tasks : by_worker) count -= tasks;
  CHECK(count == 0);
}

void test_concurrent_callers_with_differing_thread_counts() {
  std::vector<std::thread> callers;
  for (int caller = 0; caller < 4; ++caller) {
    callers.emplace_back([caller] {
      for (int round = 0; round < 100; ++round) check_each_task_runs_once(1 + (round + caller) % 7, round * 13 % 50);
    });
  }
  for (std::thread& caller : callers) caller.join();
}

// Each task waits for all the others, so this ends only if every worker wakes; and so must the caller, which is
// left to wait for longer than it spins.
void test_sleeping_workers_and_callers_wake() {
  for (int round = 0; round < 12; ++round) {
    std::this_thread::sleep_for(round * 200us);
    const int threads = 2 + round % 4;
    std::atomic<int> arrived = 0;
    std::vector<int> finished(threads);
    run(threads, threads, kNeverCancelled, [&](Index, int worker) {
      for (++arrived; arrived < threads;) std::this_thread::yield();
      if (worker) std::this_thread::sleep_for(2ms);
      ++finished[worker];
    });
    CHECK(std::count(finished.begin(), finished.end(), 1) == threads);
  }
}

void test_no_task_starts_after_a_cancel() {
  for (int threads : {1, 2, 5}) {
    std::atomic<bool> cancelled = false;
    std::atomic<int> started = 0;
    const auto cancel = [&](Index, int) {
      ++started;
      cancelled = true;
    };
    run(threads, 10000, cancelled, cancel);
    CHECK(started >= 1 && started <= threads);
    started = 0;
    run(threads, 10000, cancelled, cancel);
    CHECK(started == 0);
    check_each_task_runs_once(threads, 100);
  }
}

}  // namespace

int main() {
  test_concurrent_callers_with_differing_thread_counts();
  test_sleeping_workers_and_callers_wake();
  test_no_task_starts_after_a_cancel();
}
