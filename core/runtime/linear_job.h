#pragma once

#include <vector>

#include "runtime/workspace.h"

namespace nybble {

// Runs a Linear: rounds its source once for each layout, then shares out the strips of all its
// matrices as one job.
class LinearJob {
 public:
  void run(const Linear& op, Workspace& workspace);

 private:
  struct Rounded {
    Layout layout;
    Input input;
  };

  void round_source(const Linear& op, Workspace& workspace);
  Input input_for(const Matrix& matrix, const Rows& source, int n_tokens) const;

  std::vector<Rounded> rounded_;
  std::vector<Memory> storage_;  // for each of rounded_
};

}  // namespace nybble
