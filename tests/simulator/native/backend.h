// A c10d backend that hands each call to its Python subclass, in backend.py.
// Sources are in pytorch's torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp.
#pragma once

#include <pybind11/chrono.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <future>

#include "device.h"

namespace sim {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// Runs a Python function on another thread. So, as when NCCL blocks, the caller's stack shows no
// frame of it, and no signal interrupts it.
inline py::object call_out_of_sight(const py::object& function) {
  PyObject* result = nullptr;
  std::optional<py::error_already_set> error;
  std::promise<void> done;  // An exiting interpreter ends the thread, and the caller waits on.
  {
    py::gil_scoped_release release;
    auto finished = done.get_future();
    std::thread thread([&] {
      auto gil = PyGILState_Ensure();
      result = PyObject_CallNoArgs(function.ptr());
      if (!result) error.emplace();
      PyGILState_Release(gil);
      done.set_value();
    });
    finished.wait();
    thread.join();
  }
  if (error) throw *error;
  return py::reinterpret_steal<py::object>(result);
}

// The future is complete as soon as the work is queued (ProcessGroupNCCL::collective).
class Work : public c10d::Work {
 public:
  Work(const Tensors& outputs, bool is_barrier) : is_barrier_(is_barrier) {
    future_->markCompleted(outputs);
  }

  // The host waits only for a barrier, or if given a timeout (WorkNCCL::wait).
  bool wait(std::chrono::milliseconds timeout) override {
    if (timeout.count() == 0) {
      if (is_barrier_) stream.synchronize(ticket_);
      return true;
    }
    ++host_syncs;
    auto deadline = std::chrono::steady_clock::now() + timeout;
    while (!isCompleted()) {
      TORCH_CHECK_WITH(DistBackendError, std::chrono::steady_clock::now() < deadline,
                       "Watchdog caught collective operation timeout");
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    return true;
  }
  bool isCompleted() override { return stream.reached(ticket_); }
  Tensors result() override { return future_->value().toTensorVector(); }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }

 private:
  const bool is_barrier_;
  const uint64_t ticket_ = stream.ticket();
  const c10::intrusive_ptr<c10::ivalue::Future> future_ =
      c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
};

class Backend : public c10d::Backend {
 public:
  Backend(int rank, int size) : c10d::Backend(rank, size) {}

  std::atomic<uint64_t> sequence_number{0};

  const std::string getBackendName() const override { return "nccl"; }
  bool supportsSplitting() const override { return true; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return sequence_number; }
  c10::intrusive_ptr<Options> getBackendOptions() override {
    return call<c10::intrusive_ptr<Options>>("on_options");
  }
  void setTimeout(std::chrono::milliseconds timeout) override {
    call("_set_default_timeout", timeout);
  }
  void eagerConnectSingleDevice(at::Device device) override { call("on_connect", device); }
  void nocolor_split(at::Device device) { call("on_nocolor_split", device); }
  void abort() override { call("on_abort"); }
  void shutdown() override { call("on_shutdown"); }
  c10::intrusive_ptr<c10d::Backend> split(
      const c10::intrusive_ptr<c10d::Store>& store, const std::vector<int>& ranks,
      const c10::intrusive_ptr<Options>& options) override {
    return call<c10::intrusive_ptr<c10d::Backend>>("on_split", store, ranks, options->group_name);
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return collective("broadcast", options, tensors, tensors, options.rootRank);
  }
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return collective("all_reduce", options, tensors, tensors, op(options));
  }
  WorkPtr allreduce_coalesced(
      Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override {
    return collective("all_reduce_coalesced", options, tensors, tensors, op(options));
  }
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return collective("reduce", options, tensors, tensors, op(options), options.rootRank);
  }
  WorkPtr allgather(
      std::vector<Tensors>& outs, Tensors& ins, const c10d::AllgatherOptions& options) override {
    return collective("all_gather", options, outs.back(), outs.back(), ins);
  }
  WorkPtr _allgather_base(Tensor& out, Tensor& in, const c10d::AllgatherOptions& options) override {
    return collective("all_gather_base", options, {out}, Tensors{out}, Tensors{in});
  }
  WorkPtr allgather_into_tensor_coalesced(
      Tensors& outs, Tensors& ins, const c10d::AllgatherOptions& options) override {
    return collective("all_gather_base", options, outs, outs, ins);
  }
  WorkPtr reduce_scatter(Tensors& outs, std::vector<Tensors>& ins,
                         const c10d::ReduceScatterOptions& options) override {
    return collective("reduce_scatter", options, outs, outs, ins.back(), op(options));
  }
  WorkPtr _reduce_scatter_base(
      Tensor& out, Tensor& in, const c10d::ReduceScatterOptions& options) override {
    return collective("reduce_scatter_base", options, {out}, Tensors{out}, Tensors{in}, op(options));
  }
  WorkPtr reduce_scatter_tensor_coalesced(
      Tensors& outs, Tensors& ins, const c10d::ReduceScatterOptions& options) override {
    return collective("reduce_scatter_base", options, outs, outs, ins, op(options));
  }
  WorkPtr gather(
      std::vector<Tensors>& outs, Tensors& ins, const c10d::GatherOptions& options) override {
    auto results = outs.empty() ? Tensors{} : outs[0];
    return collective("gather", options, results, outs, ins, options.rootRank);
  }
  WorkPtr scatter(
      Tensors& outs, std::vector<Tensors>& ins, const c10d::ScatterOptions& options) override {
    return collective("scatter", options, outs, outs, ins, options.rootRank);
  }
  WorkPtr alltoall(Tensors& outs, Tensors& ins, const c10d::AllToAllOptions& options) override {
    return collective("all_to_all", options, outs, outs, ins);
  }
  WorkPtr alltoall_base(Tensor& out, Tensor& in, std::vector<int64_t>& out_sizes,
                        std::vector<int64_t>& in_sizes,
                        const c10d::AllToAllOptions& options) override {
    return collective("all_to_all_base", options, {out}, out, in, out_sizes, in_sizes);
  }
  WorkPtr send(Tensors& tensors, int peer, int) override {
    call("on_transfer", "send", tensors, peer);
    return c10::make_intrusive<Work>(tensors, false);
  }
  WorkPtr recv(Tensors& tensors, int peer, int) override {
    call("on_transfer", "recv", tensors, peer);
    return c10::make_intrusive<Work>(tensors, false);
  }
  WorkPtr barrier(const c10d::BarrierOptions& options) override {
    call("on_barrier", options.device_ids);
    if (options.asyncOp) return c10::make_intrusive<Work>(Tensors{}, true);
    stream.synchronize(stream.ticket());
    return nullptr;
  }

 private:
  template <class CallOptions>
  static c10d::ReduceOp::RedOpType op(const CallOptions& options) {
    return options.reduceOp.op_;
  }

  // A Python method that has to block returns a function that does so.
  template <class Result = void, class... Arguments>
  Result call(const char* method, const Arguments&... arguments) {
    py::gil_scoped_acquire gil;
    py::object result = py::cast(this).attr(method)(arguments...);
    if (PyCallable_Check(result.ptr())) result = call_out_of_sight(result);
    if constexpr (!std::is_void_v<Result>) return result.is_none() ? Result() : result.cast<Result>();
  }

  // There is no work to wait for unless the call is asynchronous (ProcessGroupNCCL::collective).
  template <class CallOptions, class... Arguments>
  WorkPtr collective(const char* name, const CallOptions& options, const Tensors& results,
                     const Arguments&... arguments) {
    call("on_collective", name, arguments...);
    return options.asyncOp ? c10::make_intrusive<Work>(results, false) : nullptr;
  }
};

}  // namespace sim
