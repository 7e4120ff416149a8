#include "bindings/common.h"

NB_MODULE(_core, m) {
  // A daemon thread may rightly hold a model when the interpreter exits.
  nanobind::set_leak_warnings(false);
  m.attr("BUILD_TYPE") = NYBBLE_BUILD_TYPE;
  m.def("available_isas", [] {
    std::vector<std::string> names;
    for (const nybble::KernelSet* kernels : nybble::available_kernels())
      names.push_back(kernels->name);
    return names;
  });
  nybble::bind_weights(m);
  nybble::bind_program(m);
  nybble::bind_experts(m);
  nybble::bind_gpu(m);
  nybble::bind_model(m);
  nybble::bind_rounding(m);
  nybble::bind_moments(m);
  nybble::bind_sampling(m);
}
