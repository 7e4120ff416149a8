// The calls to wgpu-native that are too many for Python, or must not run in it. The core neither
// includes nor links wgpu: backends/gpu/native.py checks these signatures and passes addresses.
#include <atomic>
#include <chrono>
#include <memory>

#include "bindings/common.h"

namespace nybble {

namespace {

struct StringView {
  const char* data;
  size_t length;
};
using SetPipeline = void (*)(void* pass, void* pipeline);
using SetBindGroup = void (*)(void* pass, uint32_t index, void* group, size_t n_offsets,
                              const uint32_t* offsets);
using DispatchWorkgroups = void (*)(void* pass, uint32_t x, uint32_t y, uint32_t z);
using PollDevice = uint32_t (*)(void* device, uint32_t wait, const uint64_t* submission);

void* pointer(uintptr_t address) { return reinterpret_cast<void*>(address); }

void replay(uintptr_t set_pipeline, uintptr_t set_bind_group, uintptr_t dispatch, uintptr_t pass,
            Array<const uint64_t, 2> dispatches) {
  require(dispatches.shape(1) == 5, "a dispatch is a pipeline, a bind group and a grid");
  const WithoutGil unlocked;
  uint64_t pipeline = 0;
  for (size_t i = 0; i < dispatches.shape(0); ++i) {
    const uint64_t* row = dispatches.data() + 5 * i;
    if (row[0] != pipeline) {
      pipeline = row[0];
      reinterpret_cast<SetPipeline>(set_pipeline)(pointer(pass), pointer(pipeline));
    }
    reinterpret_cast<SetBindGroup>(set_bind_group)(pointer(pass), 0, pointer(row[1]), 0, nullptr);
    reinterpret_cast<DispatchWorkgroups>(dispatch)(pointer(pass), row[2], row[3], row[4]);
  }
}

// A callback in Python would swallow a KeyboardInterrupt, and its reader would wait for ever.
// wgpu may call back on any thread, even after the reader has gone, so both own the status.
class Mapping {
 public:
  static void finish(uint32_t status, StringView, void* owner, void*) {
    const std::unique_ptr<Status> owned(static_cast<Status*>(owner));
    (*owned)->store(status);
  }

  uintptr_t share() const { return reinterpret_cast<uintptr_t>(new Status(status_)); }
  uint32_t status() const { return status_->load(); }

  void wait(uintptr_t poll_device, uintptr_t device, uint64_t submission, double spin_s) const {
    using Clock = std::chrono::steady_clock;
    const auto poll = reinterpret_cast<PollDevice>(poll_device);
    const WithoutGil unlocked;
    const auto deadline = Clock::now() + std::chrono::duration<double>(spin_s);
    while (!status() && Clock::now() < deadline) poll(pointer(device), 0, nullptr);
    if (!status()) poll(pointer(device), 1, &submission);
  }

 private:
  using Status = std::shared_ptr<std::atomic<uint32_t>>;
  Status status_ = std::make_shared<std::atomic<uint32_t>>(0);
};

}  // namespace

void bind_gpu(nb::module_& m) {
  m.def("replay_dispatches", replay);
  nb::class_<Mapping>(m, "GpuMapping")
      .def(nb::init<>())
      .def_static("callback", [] { return reinterpret_cast<uintptr_t>(&Mapping::finish); })
      .def("share", &Mapping::share)
      .def_prop_ro("status", &Mapping::status)
      .def("wait", &Mapping::wait);
}

}  // namespace nybble
