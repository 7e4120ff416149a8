#pragma once

#include <span>
#include <vector>

#include "runtime/workspace.h"

namespace nybble {

struct Product {
  const Projection* projection;
  Rows source;
  Rows out;
  int n_tokens;
};

// Runs several products at once: prepares each source once for each form that its matrices want,
// then shares out the strips of all of them as one job.
class ProductJob {
 public:
  void run(std::span<const Product> products, bool float_input, Workspace& workspace);

 private:
  struct Prepared {
    const float* source;
    size_t source_stride;
    const Matrix* matrix;  // the first that wants it
    bool is_rounded;
    Input input;
  };
  struct Task {
    int weight_input;  // in prepared_
    int gate_input;
    int block_tokens;
    int end_item;
  };
  struct TokenRange {
    int prepared;
    int first_token;
  };

  int request_input(const Product& product, const Matrix& matrix, bool float_input);
  void place_inputs();
  void prepare_inputs(Workspace& workspace);

  std::vector<Prepared> prepared_;
  std::vector<Task> tasks_;  // for each product
  std::vector<TokenRange> ranges_;
  Memory storage_;
};

}  // namespace nybble
