// The device's operators. Those that compute are the CPU's, run on the memory behind the tensors.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include "device.h"

namespace sim {

using torch::jit::Stack;

template <class Convert>
c10::IValue map_tensors(const c10::IValue& value, Convert convert) {
  if (value.isTensor()) return convert(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) list.push_back(map_tensors(item, convert));
  return list;
}

// One call's arguments as the CPU's operator takes them.
struct HostCall {
  Stack arguments;
  std::vector<size_t> written;  // The tensor arguments that the operator writes to.
  std::optional<c10::Device> device;

  HostCall(const c10::FunctionSchema& schema, const Stack& given) {
    for (size_t i = 0; i < given.size(); ++i) {
      const auto& formal = schema.arguments()[i];
      bool writes = formal.alias_info() && formal.alias_info()->isWrite();
      if (writes && given[i].isTensor()) written.push_back(i);
      if (given[i].isDevice()) {
        device = given[i].toDevice();
        arguments.emplace_back(c10::Device(c10::kCPU));
        continue;
      }
      arguments.push_back(map_tensors(given[i], [&](const Tensor& tensor) {
        if (!tensor.defined()) return tensor;
        // A GPU's operators take scalars and indices from the CPU, and read them at once.
        if (tensor.is_cpu() && !writes && (tensor.dim() == 0 || formal.name() == "indices"))
          return tensor.detach().clone();
        TORCH_CHECK(!tensor.is_cpu() && tensor.device() == device.value_or(tensor.device()),
                    "Expected all tensors to be on the same device, in ", schema.name());
        device = tensor.device();
        return on_host(tensor);
      }));
    }
  }
};

// Whether the host must wait for the result on a GPU too, to learn a value or a size.
inline bool needs_result(const c10::OperatorHandle& op, const Stack& given) {
  if (op.schema().name() != "aten::index")
    return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
  bool has_mask = false;
  map_tensors(given[1], [&](const Tensor& index) {
    has_mask |= index.defined() && index.is_privateuseone() && index.scalar_type() == at::kBool;
    return index;
  });
  return has_mask;
}

// Whether all results are arguments that have their sizes, so that nothing must be computed yet.
// torch allocates the result of most operators and then calls their `out` form, so most are.
inline bool can_queue(const c10::OperatorHandle& op, const HostCall& call) {
  if (op.hasTag(at::Tag::nondeterministic_seeded)) return false;  // It uses the CPU's generator.
  for (const auto& result : op.schema().returns())
    if (!result.alias_info()) return false;
  for (auto i : call.written)
    if (op.schema().arguments()[i].is_out() && !call.arguments[i].toTensor().numel()) return false;
  return true;
}

inline void follow_resize(const Tensor& tensor, const Tensor& host) {
  if (tensor.sizes() == host.sizes()) return;
  tensor.storage().set_data_ptr_noswap(hide(host.storage()));
  tensor.storage().set_nbytes(host.storage().nbytes());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides());
}

inline Stack run_on_host(const c10::OperatorHandle& op, Stack arguments) {
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  op.callBoxed(arguments);
  return arguments;
}

// Queues any operator, by learning the sizes of its results from its meta kernel. That is slow,
// so it is kept for when waiting would never end. Returns the results as the host sees them.
inline Stack queue_by_sizes(const c10::OperatorHandle& op, const Stack& given) {
  HostCall call(op.schema(), given);
  auto blank = [](const Tensor& like, c10::Device device) {
    if (!like.defined()) return like;
    return at::empty_strided(like.sizes(), like.strides(), like.options().device(device));
  };
  Stack meta;
  for (const auto& argument : call.arguments) {
    auto to_meta = [&](const Tensor& tensor) { return blank(tensor, c10::kMeta); };
    meta.push_back(argument.isDevice() ? c10::Device(c10::kMeta) : map_tensors(argument, to_meta));
  }
  Stack results;
  Tensors promised;
  for (const auto& sized : run_on_host(op, meta)) {
    results.push_back(map_tensors(sized, [&](const Tensor& tensor) {
      return promised.emplace_back(blank(tensor, c10::kCPU));
    }));
  }
  for (auto i : call.written) given[i].toTensor().resize_(meta[i].toTensor().sizes());
  stream.push([op, promised, arguments = HostCall(op.schema(), given).arguments] {
    c10::InferenceMode without_autograd;
    auto next = promised.begin();
    for (const auto& result : run_on_host(op, arguments)) {
      map_tensors(result, [&](const Tensor& tensor) {
        if (auto target = *next++; target.defined()) target.copy_(tensor);
        return tensor;
      });
    }
  });
  return results;
}

inline void fallback(const c10::OperatorHandle& op, Stack* stack) {
  const auto& schema = op.schema();
  auto given = torch::jit::pop(*stack, schema.arguments().size());
  HostCall call(schema, given);
  c10::OptionalDeviceGuard guard(call.device);

  Stack results;
  bool synchronizes = needs_result(op, given);
  if (!synchronizes && !stream.idle() && can_queue(op, call)) {
    stream.push([op, arguments = call.arguments] { run_on_host(op, arguments); });
  } else if (!synchronizes && stream_is_held) {
    results = queue_by_sizes(op, given);
  } else {
    synchronizes ? stream.synchronize(stream.ticket()) : stream.wait(stream.ticket());
    results = run_on_host(op, call.arguments);
    for (auto i : call.written) follow_resize(given[i].toTensor(), call.arguments[i].toTensor());
  }
  for (size_t i = 0, next = 0; i < schema.returns().size(); ++i) {
    auto* alias = schema.returns()[i].alias_info();
    TORCH_CHECK_NOT_IMPLEMENTED(!alias || alias->isWrite(), "the simulator lacks ", schema.name());
    stack->push_back(alias ? given[call.written[next++]] : map_tensors(results[i], on_device));
  }
}

// A copy to or from the host waits for the stream unless it is non_blocking
// (pytorch, aten/src/ATen/native/cuda/Copy.cu, copy_kernel_cuda).
inline Tensor copy(const Tensor& from, const Tensor& to, bool non_blocking) {
  bool blocks = !non_blocking && (from.is_cpu() || to.is_cpu());
  if (blocks) stream.synchronize(stream.ticket());
  bool now = blocks || stream.idle();
  auto source = from.is_cpu() && !now ? from.detach().clone() : on_host(from);
  auto run = [source, target = on_host(to)] {
    c10::InferenceMode without_autograd;
    target.detach().copy_(source);
  };
  now ? run() : stream.push(run);
  return to;
}

inline void grow_to_fit(const Tensor& tensor) {
  auto bytes = at::detail::computeStorageNbytes(
      tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (bytes > tensor.storage().nbytes()) resize_storage(tensor.storage(), bytes);
}

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

inline Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype,
                    std::optional<at::Layout>, std::optional<at::Device> device,
                    std::optional<bool>, std::optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &allocator, kKeys, c10::dtype_or_default(dtype), format);
}

inline Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride,
                            std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                            std::optional<at::Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(
      size, stride, &allocator, kKeys, c10::dtype_or_default(dtype));
}

inline const Tensor& resize(const Tensor& tensor, at::IntArrayRef size,
                            std::optional<at::MemoryFormat>) {
  if (tensor.sizes() != size) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  grow_to_fit(tensor);
  return tensor;
}

inline Tensor& set_storage(Tensor& tensor, at::Storage storage, int64_t offset,
                           at::IntArrayRef size, at::IntArrayRef stride) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(storage);
  impl->set_storage_offset(offset);
  stride.data() ? impl->set_sizes_and_strides(size, stride) : impl->set_sizes_contiguous(size);
  grow_to_fit(tensor);
  return tensor;
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("set_.source_Storage", [](Tensor& tensor, at::Storage storage) -> Tensor& {
    return at::native::set_(tensor, storage);
  });
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("_copy_from", copy);
  library.impl("record_stream", [](Tensor&, c10::Stream) {});
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
}

}  // namespace sim
