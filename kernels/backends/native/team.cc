#include "team.h"

#include <atomic>
#include <chrono>
#include <thread>

namespace jaxq {
namespace {

using Clock = std::chrono::steady_clock;

// Waking a thread takes as long as a small product, so a helper waits this long for the next call.
constexpr std::chrono::microseconds kLinger{100};

constexpr int kMostThreads = 256;

// A helper leaves a job once it has found so many ranges in a row finished. Each look costs a cache miss.
constexpr int kFruitlessLooks = 8;

// Gives up after `kLinger`. It does not yield, which on a busy machine would lose the core for milliseconds.
template <typename Condition>
bool spin_until(Condition condition) {
  if (condition()) return true;
  for (const Clock::time_point deadline = Clock::now() + kLinger; Clock::now() < deadline;) {
    if (condition()) return true;
#ifdef __x86_64__
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
  return false;
}

// The thread that is waited for may need this core.
template <typename Condition>
void wait_until(Condition condition) {
  while (!spin_until(condition)) std::this_thread::yield();
}

// Each thread starts on a range of its own, which keeps its reads sequential, and then helps with the next.
class Job {
 public:
  Job(int64_t count, int threads, const Task& task) : task_(task), threads_(threads) {
    for (int i = 0; i < threads; ++i) {
      ranges_[i].next.store(count * i / threads, std::memory_order_relaxed);
      ranges_[i].end = count * (i + 1) / threads;
    }
  }

  // The caller has seat 0. It looks at every range, so that all tasks have begun when it returns.
  void work(int seat) {
    if (seat >= threads_) return;
    int64_t memo = -1;
    for (int i = 0, fruitless = 0; i < threads_ && (seat == 0 || fruitless < kFruitlessLooks); ++i, ++fruitless) {
      Range& range = ranges_[(seat + i) % threads_];
      for (int64_t index; range.next < range.end && (index = range.next++) < range.end; fruitless = -1) {
        task_(index, memo);
      }
    }
  }

 private:
  struct alignas(64) Range {
    std::atomic<int64_t> next;
    int64_t end;
  };

  const Task& task_;
  const int threads_;
  Range ranges_[kMostThreads];
};

// A helper writes only to its own seat and to the ranges, so that no line of the cache passes through every core.
struct alignas(64) Seat {
  enum State { kVacant, kCalled, kTaken };

  bool change(State from, State to) { return state == from && state.compare_exchange_strong(from, to); }

  std::atomic<State> state{kVacant};
  std::atomic<Job*> job{nullptr};  // whose caller may not return while it is here
};

// Where helpers find the latest job. An earlier one is finished by the threads that already have it.
struct alignas(64) Board {
  std::atomic<Job*> job{nullptr};
  std::atomic<uint64_t> posts{0};
};

// These have no destructors, so a helper may linger while the process exits.
Seat seats[kMostThreads];
Board board;
std::atomic<int> seats_ever_used{1}, most_threads{kMostThreads};

void help() {
  // Each call of a helper has left a seat for it, but others may take those that this one has yet to pass.
  int index = 1;
  while (!seats[index].change(Seat::kCalled, Seat::kTaken)) index = (index + 1) % kMostThreads;
  Seat& seat = seats[index];
  uint64_t seen;
  do {
    seen = board.posts;
    if (Job* const job = board.job) {
      seat.job = job;
      // A caller takes its job off the board before it looks at the seats.
      if (board.job == job) job->work(index);
      seat.job = nullptr;
    }
  } while (spin_until([&] { return board.posts != seen; }));
  seat.state = Seat::kVacant;
}

void call_helpers(int threads, const Schedule& schedule) {
  for (int used = seats_ever_used; used < threads;) seats_ever_used.compare_exchange_weak(used, threads);
  for (int index = 1; index < threads; ++index) {
    if (seats[index].change(Seat::kVacant, Seat::kCalled)) schedule(help);
  }
}

}  // namespace

void run_tasks(int64_t count, int threads, const Task& task, const Schedule& schedule) {
  threads = std::min<int>(threads, most_threads);
  Job job(count, threads, task);
  if (threads == 1) return job.work(0);
  board.job = &job;
  ++board.posts;
  call_helpers(threads, schedule);
  job.work(0);
  Job* own = &job;
  board.job.compare_exchange_strong(own, nullptr);
  for (int index = 1, used = seats_ever_used; index < used; ++index) {
    wait_until([&] { return seats[index].job != &job; });
  }
}

}  // namespace jaxq

extern "C" __attribute__((visibility("default"))) void jaxq_limit_threads(int threads) {
  jaxq::most_threads = std::clamp(threads, 1, jaxq::kMostThreads);
}
