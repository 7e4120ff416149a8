// What the parts of the private module nybble._core share. src/nybble/_core.pyi documents it.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <span>
#include <thread>

#include "runtime/dispatch.h"
#include "runtime/require.h"
#include "runtime/thread_pool.h"

namespace nybble {

namespace nb = nanobind;
using namespace nb::literals;

template <class Value, int kDimensions>
using Array = nb::ndarray<Value, nb::ndim<kDimensions>, nb::c_contig, nb::device::cpu>;
using Vector = Array<const float, 1>;

// Before 3.14, Python ends a daemon thread that wants the GIL during shutdown by unwinding its
// stack, which aborts the process in C++ frames like ours. Such a thread sleeps here instead.
inline void retake_gil(PyThreadState* state) {
  struct SleepIfUnwinding {
    bool unwinding = true;
    ~SleepIfUnwinding() {
      while (unwinding) std::this_thread::sleep_for(std::chrono::hours(1));
    }
  } guard;
  PyEval_RestoreThread(state);
  guard.unwinding = false;
}

class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  ~WithoutGil() { retake_gil(state_); }

  template <class Call>
  void briefly_with_gil(const Call& call) {
    retake_gil(state_);
    call();
    state_ = PyEval_SaveThread();
  }

 private:
  PyThreadState* state_;
};

// The threads and kernels that load models and then run them.
struct Workers {
  Workers(std::string_view isa, int n_threads) : kernels(find_kernels(isa)), pool(n_threads) {}

  // Calls `work`, which uses the pool, in its turn and without the GIL.
  template <class Work>
  auto in_turn(const Work& work) {
    pool.restart_if_forked();
    const WithoutGil unlocked;
    if (has_turn) return work();
    Turn turn(pool.turns());
    turn.wait();
    return work();
  }

  // This is set while the core calls back into Python for work that belongs to its own turn.
  static inline thread_local bool has_turn = false;

  const KernelSet& kernels;
  ThreadPool pool;
};

void bind_weights(nb::module_& m);
void bind_program(nb::module_& m);
void bind_experts(nb::module_& m);
void bind_gpu(nb::module_& m);
void bind_model(nb::module_& m);
void bind_rounding(nb::module_& m);
void bind_moments(nb::module_& m);
void bind_sampling(nb::module_& m);

}  // namespace nybble
