// Device memory, its counters and its reports to the profiler.
#pragma once
#include <c10/core/Allocator.h>

#include <map>

#include "state.h"

namespace sim {

constexpr int64_t kBlockBytes = 512;

struct Block {
  void* address;
  int64_t size_bytes;
  DeviceIndex device;
};

// A freed block waits for the next request of its size. Blocks are never split or given back.
class CachingAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t wanted_bytes) override {
    c10::Device device(kType, current_device);
    if (!wanted_bytes) return {nullptr, device};
    int64_t size_bytes = (wanted_bytes + kBlockBytes - 1) / kBlockBytes * kBlockBytes;
    Lock lock(state_mutex);
    Counters& held = counters[current_device];
    if (size_bytes > settings.limit_bytes - held.allocated_bytes) refuse(size_bytes, held, device);
    auto& spare = spare_[current_device][size_bytes];
    if (spare.empty()) {
      void* address = std::aligned_alloc(kBlockBytes, size_bytes);
      spare.push_back(new Block{address, size_bytes, current_device});
      held.reserved_bytes += size_bytes;
    }
    Block* block = spare.back();
    spare.pop_back();
    account(*block, size_bytes);
    return {block->address, block, &give_back, device};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  static void give_back(void* context) {
    auto* block = static_cast<Block*>(context);
    Lock lock(state_mutex);
    spare_[block->device][block->size_bytes].push_back(block);
    account(*block, -block->size_bytes);
  }
  static void account(Block block, int64_t change_bytes) {
    Counters& held = counters[block.device];
    held.allocated_bytes += change_bytes;
    held.peak_bytes = std::max(held.peak_bytes, held.allocated_bytes);
    if (!settings.report_memory) return;
    StandIn::when_visible([=] {
      c10::reportMemoryUsageToProfiler(block.address, change_bytes, held.allocated_bytes,
                                       held.reserved_bytes, {kType, block.device});
    });
  }
  static void refuse(int64_t size_bytes, Counters held, c10::Device device) {
    if (settings.report_memory)
      StandIn::when_visible([=] {
        c10::reportOutOfMemoryToProfiler(size_bytes, held.allocated_bytes, held.reserved_bytes,
                                         device);
      });
    C10_THROW_ERROR(OutOfMemoryError,
                    c10::str(device, " out of memory. Tried to allocate ", size_bytes, " bytes. ",
                             held.allocated_bytes, " of ", settings.limit_bytes, " are in use."));
  }
  // Never destroyed, because tensors can be freed after this library's destructors have run.
  static inline auto* spare_ = new std::map<int64_t, std::vector<Block*>>[kDeviceCount];
};

CachingAllocator allocator;
REGISTER_ALLOCATOR(kType, &allocator);

}  // namespace sim
