// Persistent threads that share out the tasks of one op at a time.
#pragma once

#include <sys/types.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "types.h"

namespace foveal {

// Tells the core that this thread is spinning.
void relax();

// A thread's working memory. What a task takes is uninitialised, and is its own until it returns.
class Scratch {
 public:
  template <class T>
  T* take(Index count) {
    return static_cast<T*>(take_bytes(count * sizeof(T)));
  }
  void reset() { taken_ = 0; }
  Index bytes() const { return bytes_; }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  struct Buffer {
    std::unique_ptr<Line[]> lines;
    Index size = 0;
  };

  void* take_bytes(Index bytes);

  std::vector<Buffer> buffers_;  // The nth request of every task gets the nth buffer.
  std::size_t taken_ = 0;
  Index bytes_ = 0;
};

// The caller works too, and waits for tasks rather than for threads. A job therefore finishes
// even if no worker gets a core, and in a forked child, which has no workers.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  Index size() const { return static_cast<Index>(scratch_.size()); }
  Index scratch_bytes() const;
  // Working memory for all the tasks of one op. The op must hold `lock()` while it uses this.
  Scratch& shared() { return shared_; }
  std::unique_lock<std::recursive_mutex> lock() { return std::unique_lock(caller_); }
  // Counts the tasks that have been claimed so far. Any thread may ask.
  Index progress() const { return given_ - unclaimed_; }

  // Calls `task(index, scratch)` for every index below `count`. If tasks throw, the
  // others still run, and the caller then gets the first exception.
  template <class Task>
  void for_each(Index count, const Task& task) {
    run(count, &task, [](const void* erased, Index index, Scratch& scratch) {
      (*static_cast<const Task*>(erased))(index, scratch);
    });
  }

  // Calls `task(piece, scratch)` for consecutive pieces of `range`, `grain` long but for the last.
  template <class Task>
  void for_each_range(Range range, Index grain, const Task& task) {
    if (range.size() <= 0) return;
    for_each(ceil_div(range.size(), grain), [&](Index index, Scratch& scratch) {
      const Index begin = range.begin + index * grain;
      task(Range{begin, std::min(begin + grain, range.end)}, scratch);
    });
  }

 private:
  using Invoke = void (*)(const void*, Index, Scratch&);

  // A forked child must not touch these: their threads exist in the parent alone.
  struct Workers {
    std::vector<std::thread> threads;
    std::mutex mutex;
    std::condition_variable wake;
  };

  void run(Index count, const void* task, Invoke invoke);
  void drain(Scratch& scratch);
  void work(Scratch& scratch);
  bool spin_for_work() const;
  void wake_workers();
  void stop();

  // Apple's cache lines are this long, and Intel's are fetched in pairs.
  static constexpr std::size_t kApart = 128;

  // The job. A thread reads it only while it holds a claim, and so while it cannot change.
  alignas(kApart) std::atomic<Index> unclaimed_{0};
  Index count_ = 0;
  const void* task_ = nullptr;
  Invoke invoke_ = nullptr;

  alignas(kApart) std::atomic<Index> unfinished_{0};
  std::atomic<bool> has_failed_{false};
  std::exception_ptr failure_;

  alignas(kApart) std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};

  alignas(kApart) std::recursive_mutex caller_;
  std::atomic<Index> given_{0};
  std::vector<Scratch> scratch_;
  Scratch shared_;
  std::unique_ptr<Workers> workers_;
  pid_t owner_;
};

}  // namespace foveal
