// Runs jobs from three callers at once on teams of up to 24, and then on a team that is limited to three.

#include <atomic>
#include <cassert>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

#include "backends/native/team.h"

extern "C" void jaxq_limit_threads(int threads);

void schedule(void (*help)()) { std::thread(help).detach(); }

void call_many_times(int seed) {
  for (int job = 0; job < 300; ++job) {
    const int count = (job * 37 + seed) % 200, threads = 1 + (job + seed) % 24;
    std::vector<int> runs(count);
    const auto task = [&](int64_t index, int64_t&) {
      if (index % 50 == 7) std::this_thread::yield();
      ++runs[index];
    };
    jaxq::run_tasks(count, threads, task, schedule);
    assert(runs == std::vector<int>(count, 1));
  }
}

int main() {
  std::thread first(call_many_times, 1), second(call_many_times, 2);
  call_many_times(3);
  first.join();
  second.join();

  jaxq_limit_threads(3);
  std::this_thread::sleep_for(std::chrono::milliseconds(200));  // The helpers leave.
  std::mutex mutex;
  std::set<std::thread::id> workers;
  const auto task = [&](int64_t, int64_t&) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    const std::lock_guard<std::mutex> guard(mutex);
    workers.insert(std::this_thread::get_id());
  };
  jaxq::run_tasks(200, 24, task, schedule);
  assert(workers.size() == 3);
}
