// Prints the seconds that the textbook matmul takes for two float32 matrices of N x N, on one thread.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <vector>

int main(int, char** arguments) {
  const long n = std::atol(arguments[1]);
  std::vector<float> a(n * n), b(n * n), c(n * n);
  for (long i = 0; i < n * n; ++i) a[i] = std::rand() / float(RAND_MAX), b[i] = std::rand() / float(RAND_MAX);
  const auto start = std::chrono::steady_clock::now();
  for (long i = 0; i < n; ++i) {
    for (long j = 0; j < n; ++j) {
      float sum = 0;
      for (long k = 0; k < n; ++k) sum += a[i * n + k] * b[k * n + j];
      c[i * n + j] = sum;
    }
  }
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  std::printf("%f %f\n", seconds.count(), c[std::rand() % (n * n)]);  // so that c is needed
}
