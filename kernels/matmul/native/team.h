// Shares a call's tasks between its own thread and helpers from a thread pool.
#pragma once

#include <cstdint>
#include <functional>

namespace jaxq {

// Runs task `index`. `memo` is the running thread's own, and is -1 before its first task of the call.
using Task = std::function<void(int64_t index, int64_t& memo)>;

// Has the pool call a function on one of its threads.
using Schedule = std::function<void(void (*)())>;

// Returns when tasks `[0, count)` have run, on at most `threads` threads. It waits only for tasks that have
// begun, never for the pool, so any number of calls may run at once, on the pool's own threads too.
void run_tasks(int64_t count, int threads, const Task& task, const Schedule& schedule);

}  // namespace jaxq
