// What the parts of the device share.
#pragma once
#include <ATen/record_function.h>
#include <c10/util/ThreadLocalDebugInfo.h>

namespace sim {

using c10::DeviceIndex;
using Lock = std::lock_guard<std::mutex>;

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr int kDeviceCount = 2;

// native.py reads and writes these two in place, so it lists the same fields in the same order.
struct Settings {
  int64_t kernel_ns = 20'000, limit_bytes = INT64_MAX, report_kernels = 1, report_memory = 1;
};
struct Counters {
  int64_t allocated_bytes, peak_bytes, reserved_bytes, synchronise_count;
};
extern "C" {
Settings settings;
Counters counters[kDeviceCount];
}

std::mutex state_mutex;
thread_local DeviceIndex current_device = 0;

// Hides from the profiler the CPU ops and CPU memory that stand in for a kernel. What happens to
// device memory meanwhile is real, and is reported when the outermost scope ends.
class StandIn {
 public:
  StandIn() : outermost_(!active), profiler_(c10::ThreadLocalDebugInfo::current()) {
    active = true;
    c10::ThreadLocalDebugInfo::_forceCurrentDebugInfo(nullptr);
  }
  ~StandIn() {
    c10::ThreadLocalDebugInfo::_forceCurrentDebugInfo(profiler_);
    if (!outermost_) return;
    active = false;
    for (auto& report : std::exchange(postponed_, {})) report();
  }
  static void when_visible(std::function<void()> report) {
    active ? postponed_.push_back(std::move(report)) : report();
  }
  static inline thread_local bool active = false;

 private:
  static inline thread_local std::vector<std::function<void()>> postponed_;
  bool outermost_;
  std::shared_ptr<c10::ThreadLocalDebugInfo> profiler_;
  at::DisableRecordFunctionGuard no_ops_;
};

}  // namespace sim
