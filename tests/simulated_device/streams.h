// One stream for each device, and the plugin that shows its work to the profiler.
#pragma once
#include <libkineto.h>
#include <output_base.h>
#include <time_since_epoch.h>
#include <torch/csrc/profiler/standalone/privateuse1_profiler.h>

#include "state.h"

namespace sim {

using libkineto::ActivityType;

constexpr int kStreamId = 7;
constexpr int64_t kLaunchDelayNs = 4'000;
constexpr int64_t kCopyNs = 1'500;

int64_t now_ns() { return libkineto::timeSinceEpoch(std::chrono::system_clock::now()); }

struct Span {
  ActivityType type;
  std::string name;
  int64_t start_ns, end_ns;
};

// A call from the host, and the work that it queued on the device if it is a launch.
struct Call {
  Span on_host;
  std::optional<Span> on_device;
  DeviceIndex device = current_device;
  int32_t thread = libkineto::systemThreadId();
  uint64_t op_id = open_ops.empty() ? 0 : open_ops.back();
  static inline thread_local std::vector<uint64_t> open_ops;
};

int64_t busy_until_ns[kDeviceCount];
std::vector<Call>* call_log = nullptr;  // That of the running profile, if there is one.

// Calls carry CUDA's names, as ROCm's do too, since those are what users' traces hold.
void enqueue(ActivityType type, std::string name, int64_t length_ns) {
  if (StandIn::active) return;
  int64_t called_ns = now_ns();
  Lock lock(state_mutex);
  int64_t start_ns = std::max(busy_until_ns[current_device], called_ns + kLaunchDelayNs);
  busy_until_ns[current_device] = start_ns + length_ns;
  if (!call_log) return;
  auto api = type == ActivityType::GPU_MEMCPY ? "cudaMemcpyAsync" : "cudaLaunchKernel";
  call_log->push_back({{ActivityType::CUDA_RUNTIME, api, called_ns, now_ns()},
                       Span{type, std::move(name), start_ns, start_ns + length_ns}});
}

void drain(DeviceIndex device, const char* api) {
  if (StandIn::active) return;
  int64_t called_ns = now_ns();
  std::unique_lock lock(state_mutex);
  std::chrono::nanoseconds left(busy_until_ns[device] - called_ns);
  lock.unlock();
  std::this_thread::sleep_for(left);
  lock.lock();
  if (call_log) call_log->push_back({{ActivityType::CUDA_RUNTIME, api, called_ns, now_ns()}});
}

extern "C" void synchronise(int device) {
  ++std::atomic_ref(counters[device].synchronise_count);
  drain(device, "cudaDeviceSynchronize");
}

// ---- The profiler's plugin

class Profile final : public libkineto::IActivityProfilerSession {
 public:
  explicit Profile(std::set<ActivityType> wanted) : wanted_(std::move(wanted)) {}
  ~Profile() override { stop(); }
  void start() override {
    Lock lock(state_mutex);
    call_log = &calls_;
  }
  void stop() override {
    Lock lock(state_mutex);
    if (call_log == &calls_) call_log = nullptr;
    stopped_ns_ = now_ns();
  }
  void processTrace(libkineto::ActivityLogger&) override {}
  void processTrace(libkineto::ActivityLogger& logger, libkineto::getLinkedActivityCallback find_op,
                    int64_t, int64_t) override {
    static int32_t correlation = 0;
    for (const Call& call : calls_) {
      ++correlation;
      auto* op = call.op_id ? find_op(call.op_id) : nullptr;
      if (auto* launch = add(call.on_host, correlation, op)) {
        launch->device = libkineto::processId();
        launch->resource = call.thread;
        launch->flow.start = true;
      }
      // As with CUPTI, work that had not finished when the profile stopped is lost.
      if (!call.on_device || !settings.report_kernels || call.on_device->end_ns > stopped_ns_)
        continue;
      if (auto* work = add(*call.on_device, correlation, op)) {
        work->device = call.device;
        work->resource = kStreamId;
        work->addMetadata("device", work->device);
        work->addMetadata("stream", kStreamId);
      }
    }
    for (auto& activity : trace_->activities) logger.handleGenericActivity(*activity);
  }
  void pushCorrelationId(uint64_t op_id) override { Call::open_ops.push_back(op_id); }
  void popCorrelationId() override {
    if (!Call::open_ops.empty()) Call::open_ops.pop_back();
  }
  std::unique_ptr<libkineto::CpuTraceBuffer> getTraceBuffer() override { return std::move(trace_); }
  std::unique_ptr<libkineto::DeviceInfo> getDeviceInfo() override { return {}; }
  std::vector<libkineto::ResourceInfo> getResourceInfos() override { return {}; }
  std::vector<std::string> errors() override { return {}; }

 private:
  libkineto::GenericTraceActivity* add(const Span& span, int32_t correlation,
                                       const libkineto::ITraceActivity* op) {
    if (!wanted_.contains(span.type)) return nullptr;
    trace_->emplace_activity(trace_->span, span.type, span.name);
    auto* activity = trace_->activities.back().get();
    std::tie(activity->startTime, activity->endTime) = std::tie(span.start_ns, span.end_ns);
    activity->linked = op;
    activity->flow.type = libkineto::kLinkAsyncCpuGpu;
    activity->flow.id = activity->id = correlation;
    activity->addMetadata("correlation", correlation);
    return activity;
  }
  std::set<ActivityType> wanted_;
  std::vector<Call> calls_;
  int64_t stopped_ns_ = 0;
  std::unique_ptr<libkineto::CpuTraceBuffer> trace_{new libkineto::CpuTraceBuffer};
};

class Profiler final : public libkineto::IActivityProfiler {
  using Types = std::set<ActivityType>;
  using Session = std::unique_ptr<libkineto::IActivityProfilerSession>;
  const std::string name_ = "sim";
  const Types offered_ = {ActivityType::CUDA_RUNTIME, ActivityType::CONCURRENT_KERNEL,
                          ActivityType::GPU_MEMCPY};

 public:
  const std::string& name() const override { return name_; }
  const Types& availableActivities() const override { return offered_; }
  Session configure(const Types& wanted, const libkineto::Config&) override {
    return std::make_unique<Profile>(wanted);
  }
  Session configure(int64_t, int64_t, const Types& wanted, const libkineto::Config&) override {
    return std::make_unique<Profile>(wanted);
  }
};
REGISTER_PRIVATEUSE1_PROFILER(Profiler);

}  // namespace sim
