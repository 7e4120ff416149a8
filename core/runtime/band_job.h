#pragma once

#include <span>
#include <vector>

#include "runtime/prepared_inputs.h"

namespace nybble {

// Runs the products of one source a token at a time, and reads only the weights of the inputs that
// are not zero. The bits are the same as ProductJob's.
class BandJob {
 public:
  // Whether it can, and is likely to be faster.
  static bool suits(std::span<const Product> products, bool float_input);

  // Returns the weights that it left unread, summed over the tokens.
  double run(std::span<const Product> products, Workspace& workspace);

 private:
  struct Task {
    const Product* product;
    int weight_input;  // in inputs_
    int gate_input;
    int band;
  };

  PreparedInputs inputs_;
  std::vector<Task> tasks_;
};

}  // namespace nybble
