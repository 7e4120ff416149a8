#pragma once

#include <span>
#include <vector>

#include "runtime/prepared_inputs.h"

namespace nybble {

// Runs several products at once, and shares out the strips of all of them as one job. It reads
// every weight. A quantized matrix placed by input is turned back into strips, a slice at a time.
class ProductJob {
 public:
  void run(std::span<const Product> products, bool float_input, Workspace& workspace);

 private:
  struct Task {
    int weight_input;  // in inputs_
    int gate_input;
    int block_tokens;
    int n_blocks;
    int run_strips;  // these take every block of tokens before the next strips do
    int end_item;
  };
  // The slice that a thread last restored.
  struct Restored {
    Memory memory;
    const uint8_t* matrix = nullptr;
    int slice = 0;
  };

  void make_room(const Matrix& matrix, bool is_gate, int n_threads);

  PreparedInputs inputs_;
  std::vector<Task> tasks_;         // for each product
  std::vector<Restored> restored_;  // [thread][weight, gate]
};

}  // namespace nybble
