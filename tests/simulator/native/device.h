// The device: its memory, and the interfaces through which torch selects and waits for it.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>

#include "stream.h"

namespace sim {

using at::Tensor;
using Tensors = std::vector<Tensor>;

// Device memory is host memory, with a bit set in its address so that the host's use is a SIGSEGV.
constexpr uintptr_t kHiddenBit = 1ULL << 62;

inline void release_host_storage(void* context) { delete static_cast<c10::Storage*>(context); }

inline c10::DataPtr hide(c10::Storage host) {
  touched_devices |= 1ULL << current_device;
  auto address = host.nbytes() ? reinterpret_cast<uintptr_t>(host.data()) | kHiddenBit : 0;
  return {reinterpret_cast<void*>(address), new c10::Storage(std::move(host)),
          release_host_storage, {kDeviceType, current_device}};
}

inline c10::Storage host_storage(const c10::Storage& storage) {
  if (auto* host = storage.data_ptr().cast_context<c10::Storage>(release_host_storage)) return *host;
  // It was made from a bare address, as when a storage is pickled.
  auto address = reinterpret_cast<uintptr_t>(storage.data()) & ~kHiddenBit;
  return {{}, storage.nbytes(), c10::DataPtr(reinterpret_cast<void*>(address), c10::kCPU)};
}

struct Allocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    c10::Storage host({}, bytes, c10::GetCPUAllocator(), /*resizable=*/true);
    if (bytes) memset(host.mutable_data(), 0xFF, bytes);  // Unwritten memory reads as NaN, or -1.
    return hide(host);
  }
  void copy_data(void*, const void*, size_t) const override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "the simulator has no copy-on-write storage");
  }
};
inline Allocator allocator;

inline Tensor tensor_like(const Tensor& like, c10::Storage storage, c10::DispatchKey key) {
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(key), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(
      like.sizes(), like.strides(), like.storage_offset());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// A CPU tensor on the same memory, which keeps that memory alive for the stream.
inline Tensor on_host(const Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_privateuseone()) return tensor;
  c10::InferenceMode writable_from_any_thread(false);
  return tensor_like(tensor, host_storage(tensor.storage()), c10::DispatchKey::CPU);
}

inline Tensor on_device(const Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  c10::Storage storage(
      {}, tensor.storage().nbytes(), hide(tensor.storage()), &allocator, /*resizable=*/true);
  return tensor_like(tensor, storage, c10::DispatchKey::PrivateUse1);
}

inline void resize_storage(const c10::Storage& storage, size_t bytes) {
  c10::DeviceGuard guard(storage.device());
  auto before = host_storage(storage);
  storage.set_data_ptr_noswap(allocator.allocate(bytes));
  storage.set_nbytes(bytes);
  if (auto kept = std::min(bytes, before.nbytes())) {
    stream.push([=, after = host_storage(storage)] {
      memcpy(after.mutable_data(), before.data(), kept);
    });
  }
}

// Every stream of torch's is the one stream. An event is its ticket plus one, so never null.
struct Guard : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  static uint64_t ticket(void* event) { return event ? reinterpret_cast<uint64_t>(event) - 1 : 0; }

  c10::DeviceType type() const override { return kDeviceType; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return {kDeviceType, current_device}; }
  Device exchangeDevice(Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < device_count, "invalid device ordinal");
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }

  c10::Stream getStream(Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  c10::Stream getDefaultStream(Device device) const override { return getStream(device); }
  c10::Stream getNewStream(Device device, int) const override { return getStream(device); }
  c10::Stream getStreamFromGlobalPool(Device device, bool) const override {
    return getStream(device);
  }
  c10::Stream exchangeStream(c10::Stream other) const override { return other; }
  bool queryStream(const c10::Stream&) const override { return stream.idle(); }
  void synchronizeStream(const c10::Stream& which) const override {
    synchronizeDevice(which.device_index());
  }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    touched_devices |= 1ULL << (index < 0 ? current_device : index);
    stream.synchronize(stream.ticket());
  }

  void record(void** event, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {
    *event = reinterpret_cast<void*>(stream.ticket() + 1);
  }
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void* event) const override { return stream.reached(ticket(event)); }
  void synchronizeEvent(void* event) const override { stream.synchronize(ticket(event)); }
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex index) const override {
    return touched_devices >> index & 1;
  }
  bool isPinnedPtr(const void*) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

}  // namespace sim
