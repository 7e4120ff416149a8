#pragma once

#include <vector>

#include "runtime/prepared_inputs.h"

namespace nybble {

// Runs a product of which only some outputs are wanted. The rows that any token wants are picked
// into strips, so the ordinary kernels multiply them, and the bits are those of the whole product.
class GatedJob {
 public:
  // Returns the weights that it left unread, times the tokens.
  double run(const Product& product, const Gating& gating, bool float_input, Workspace& workspace);

 private:
  void choose(const Product& product, const Rows& scores, float threshold);

  PreparedInputs inputs_;
  std::vector<uint8_t> is_wanted_;
  std::vector<int> chosen_;
  Memory strips_;  // one for each thread
};

}  // namespace nybble
