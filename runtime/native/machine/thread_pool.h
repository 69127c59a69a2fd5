// The process's one pool of worker threads.
#pragma once

#include "kernels/table.h"
#include "machine/stop.h"

namespace shunter {

using TaskFunction = void (*)(const void* closure, Index task, int worker);

// Runs tasks 0 to count - 1 on the caller (worker 0) and up to threads - 1 others. Each worker starts on its own
// stretch of tasks, which keeps its cache warm from call to call, and then helps the rest. One call has the pool at a
// time, and other callers work alone until it is free.
// Once `cancelled` holds, no further task starts. Tasks must not throw.
void run_in_parallel(int threads, Index count, TaskFunction function, const void* closure, const Stop& cancelled);

}  // namespace shunter
