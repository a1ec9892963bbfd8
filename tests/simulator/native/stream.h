// The one stream that all simulated devices share, and the counters that tests read.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <deque>
#include <functional>
#include <optional>
#include <thread>

namespace sim {

constexpr auto kDeviceType = c10::DeviceType::PrivateUse1;
constexpr int kFatalExitCode = 70;

inline thread_local c10::DeviceIndex current_device = 0;
inline std::atomic<int> device_count{1};
inline std::atomic<int> host_syncs{0};
inline std::atomic<bool> stream_is_held{false};
inline std::atomic<uint64_t> touched_devices{0};  // One bit for each device.

// Runs tasks in order on a thread of its own. A ticket is the number of tasks queued so far.
class Stream {
 public:
  uint64_t ticket() const { return queued_; }
  bool reached(uint64_t ticket) const { return finished_ >= ticket; }
  bool idle() const { return reached(ticket()); }

  void push(std::function<void()> task) {
    std::lock_guard lock(mutex_);
    // The thread starts with the first task, so a fork before that is safe.
    if (queued_++ == 0) std::thread([this] { run(); }).detach();
    tasks_.push_back(std::move(task));
    changed_.notify_all();
  }

  // A wait that only the simulator needs, which is therefore not counted.
  void wait(uint64_t ticket) {
    if (reached(ticket)) return;
    std::optional<py::gil_scoped_release> release;
    if (PyGILState_Check()) release.emplace();
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return reached(ticket); });
  }

  // A wait that the host would have on a GPU too.
  void synchronize(uint64_t ticket) {
    ++host_syncs;
    wait(ticket);
  }

 private:
  void run() {
    for (;;) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return !tasks_.empty(); });
      auto task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      try {
        task();
      } catch (const std::exception& error) {
        std::fprintf(stderr, "The simulated device failed: %s\n", error.what());
        std::_Exit(kFatalExitCode);
      }
      task = nullptr;
      lock.lock();
      ++finished_;
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;
  std::atomic<uint64_t> queued_{0}, finished_{0};
};

inline Stream& stream = *new Stream;  // Never destroyed: its thread outlives the interpreter.

// Queues a Python function. An exiting interpreter ends a thread that asks for the GIL by
// unwinding it, so the task holds nothing that has a destructor.
inline void push_python(py::object function) {
  stream.push([function = function.release().ptr()] {
    auto gil = PyGILState_Ensure();
    PyObject* result = PyObject_CallNoArgs(function);
    if (!result) {
      PyErr_Print();
      std::_Exit(kFatalExitCode);
    }
    Py_DECREF(result);
    Py_DECREF(function);
    PyGILState_Release(gil);
  });
}

}  // namespace sim
