// For each line that it reads, prints the float32 FMA rate in flops and the memory read bandwidth in bytes a second, on
// N threads.
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
typedef float Vector __attribute__((vector_size(kBytes)));
#if defined(__aarch64__)
constexpr int kChains = 24;
#else
constexpr int kChains = 12;
#endif
constexpr long kSteps = 500'000, kBufferBytes = 1L << 30;
volatile float seed = 0.5f;

// Threads start each round together, and their creation is not timed.
template <class Work>
double best_seconds(int threads, int rounds, Work work) {
  double best = 1e9;
  std::atomic<int> arrivals = 0;
  const auto take_part = [&](int thread) {
    int due = 0;
    const auto meet = [&] {
      for (++arrivals, due += threads; arrivals < due;) std::this_thread::yield();
      return std::chrono::steady_clock::now();
    };
    for (int round = 0; round < rounds; ++round) {
      const auto start = meet();
      meet();  // so that no thread has begun before the clock is read
      work(thread);
      const std::chrono::duration<double> time = meet() - start;
      if (thread == 0) best = std::min(best, time.count());
    }
  };
  std::vector<std::thread> pool;
  for (int thread = 0; thread < threads; ++thread) pool.emplace_back(take_part, thread);
  for (std::thread& thread : pool) thread.join();
  return best;
}

template <int kCount>
void keep(const Vector (&sums)[kCount]) {
  Vector total{};
  for (const Vector& sum : sums) total += sum;
  for (unsigned lane = 0; lane < kBytes / sizeof(float); ++lane) {
    volatile float kept = total[lane];
    (void)kept;
  }
}

template <long kStreams>
double read_rate(const void* buffer, int threads) {
  const long length = kBufferBytes / kBytes / threads / kStreams - 100;  // so that streams fall on different cache sets
  const auto read = [&](int thread) {
    const Vector* data = static_cast<const Vector*>(buffer) + thread * kStreams * length;
    Vector sums[kStreams] = {};
    for (long i = 0; i < length; ++i) {
      for (long stream = 0; stream < kStreams; ++stream) sums[stream] += data[stream * length + i];
    }
    keep(sums);
  };
  return 1.0 * threads * kStreams * length * kBytes / best_seconds(threads, 1, read);
}

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[1]);
  const auto multiply = [](int) {
    Vector sums[kChains];
    for (Vector& sum : sums) sum = Vector{} + seed;
    const Vector half = Vector{} + seed;
    for (long step = 0; step < kSteps; ++step) {
#pragma GCC unroll 24
      for (Vector& sum : sums) sum = sum * half + half;
    }
    keep(sums);
  };

  void* buffer = mmap(nullptr, kBufferBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  madvise(buffer, kBufferBytes, MADV_HUGEPAGE);
  std::memset(buffer, 0x3c, kBufferBytes);
  const double flops = 2.0 * threads * kSteps * kChains * (kBytes / sizeof(float));
  while (std::getchar() != EOF) {
    // Processors differ in how many streams they read fastest.
    const double bandwidth = std::max(read_rate<4>(buffer, threads), read_rate<8>(buffer, threads));
    std::printf("%g %g\n", flops / best_seconds(threads, 20, multiply), bandwidth);
    std::fflush(stdout);
  }
}
