// The `sim` accelerator. Its memory is host memory and its ops compute at once on the CPU. Only
// its time is simulated: each op books the next free stretch of its device's stream.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "allocator.h"
#include "streams.h"

namespace sim {

// ---- What PyTorch asks of any accelerator

struct Devices final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }
  c10::Device getDevice() const override { return {kType, current_device}; }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < kDeviceCount, "There is no device ", device);
    uncheckedSetDevice(device);
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    c10::Device before = getDevice();
    setDevice(device);
    return before;
  }
  c10::Stream getStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream only) const override { return only; }
  void synchronizeDevice(DeviceIndex device) const override {
    synchronise(device < 0 ? current_device : device);
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    drain(stream.device_index(), "cudaStreamSynchronize");
  }
  // Autograd orders streams with events. Results exist at once here, so there is nothing to order.
  void record(void**, const c10::Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Devices);

struct Backend final : at::PrivateUse1HooksInterface {
  Backend() { at::RegisterPrivateUse1HooksInterface(this); }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetAllocator(at::kCPU); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size_bytes) const override {
    c10::DeviceGuard on(storage.device());
    c10::DataPtr before = storage.set_data_ptr(allocator.allocate(size_bytes));
    std::copy_n(static_cast<char*>(before.get()), std::min(size_bytes, storage.nbytes()),
                static_cast<char*>(storage.mutable_data()));
    storage.set_nbytes(size_bytes);
  }
} backend;

// ---- Ops

using Dtype = std::optional<at::ScalarType>;
using Place = std::optional<at::Device>;
using Format = std::optional<at::MemoryFormat>;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

at::Tensor empty(at::IntArrayRef sizes, Dtype dtype, std::optional<at::Layout>, Place device,
                 std::optional<bool>, Format format) {
  c10::OptionalDeviceGuard on(device);
  return at::detail::empty_generic(sizes, &allocator, kKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, Dtype dtype,
                         std::optional<at::Layout>, Place device, std::optional<bool>) {
  c10::OptionalDeviceGuard on(device);
  auto type = c10::dtype_or_default(dtype);
  return at::detail::empty_strided_generic(sizes, strides, &allocator, kKeys, type);
}

// The CPU's version grows a storage through the storage's own allocator, which is ours.
const at::Tensor& resize(const at::Tensor& self, at::IntArrayRef sizes, Format format) {
  c10::DeviceGuard on(self.device());
  return at::native::resize_(self, sizes, format);
}

at::Tensor transfer(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  c10::DeviceGuard on(from.is_cpu() ? to.device() : from.device());
  auto same_bytes_on_cpu = [](const at::Tensor& tensor) {
    return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.dtype());
  };
  if (StandIn stand_in; to.numel()) same_bytes_on_cpu(to).copy_(same_bytes_on_cpu(from));
  auto side = [](const at::Tensor& tensor) { return tensor.is_cpu() ? "H" : "D"; };
  enqueue(ActivityType::GPU_MEMCPY, c10::str("Memcpy ", side(from), "to", side(to)), kCopyNs);
  if (!non_blocking && (from.is_cpu() || to.is_cpu()))
    drain(current_device, "cudaStreamSynchronize");
  return to;
}

at::Tensor resize_and_transfer(const at::Tensor& from, const at::Tensor& to) {
  return transfer(from, to.sizes() == from.sizes() ? to : resize(to, from.sizes(), {}), false);
}

// Every other op is one kernel on the device of its first tensor.
void compute(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::OptionalDeviceGuard on;
  for (const c10::IValue& argument : torch::jit::last(*stack, op.schema().arguments().size())) {
    bool listed = argument.isTensorList() && !argument.toListRef().empty();
    const c10::IValue& first = listed ? argument.toListRef().front() : argument;
    if (!on.current_device() && first.isTensor() && first.toTensor().is_privateuseone())
      on.reset_device(first.toTensor().device());
  }
  {
    StandIn stand_in;
    at::native::cpu_fallback(op, stack);
  }
  const std::string& name = op.schema().name();
  if (name == "aten::_local_scalar_dense") {  // `item()`, which waits for its value.
    enqueue(ActivityType::GPU_MEMCPY, "Memcpy DtoH", kCopyNs);
    drain(current_device, "cudaStreamSynchronize");
  } else {
    auto kernel = name.substr(name.rfind(':') + 1) + "_kernel";
    enqueue(ActivityType::CONCURRENT_KERNEL, kernel, settings.kernel_ns);
  }
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<compute>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty).impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("_copy_from", transfer).impl("_copy_from_and_resize", resize_and_transfer);
  // These only describe memory anew, so the CPU's versions serve.
  library.impl("view", at::native::view).impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("_reshape_alias", at::native::_reshape_alias).impl("unfold", at::native::unfold);
  library.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
  library.impl("set_.source_Storage", at::native::set_);
}

// Scripts that use autocast run, but nothing is cast.
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

}  // namespace sim
