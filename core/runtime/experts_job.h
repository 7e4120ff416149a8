#pragma once

#include <vector>

#include "runtime/expert_store.h"
#include "runtime/product_job.h"

namespace nybble {

// Runs Experts. Tokens are grouped by expert, so each chosen expert's weights are read once, and
// the others not at all. A shared expert's products join theirs, and so add no barrier.
class ExpertsJob {
 public:
  // Experts run in batches of about this many choices, which bounds the tables' memory.
  static constexpr int kMostBatchRows = 4096;

  void run(const Experts& op, ProductJob& job, Workspace& workspace);

 private:
  // A row for each choice of a batch, in the order of their places.
  struct Table {
    void fit(int n_rows, int width);
    Rows from(int row) const { return rows_from(rows, row); }
    Memory memory;
    Rows rows = {};
  };

  void group_by_expert(const Experts& op);
  // Adds the results of the experts from `first` to `end` to the output. Batches run in rising
  // order, so the bits do not depend on where they are cut.
  void run_batch(const Experts& op, int first, int end, ExpertStore::Fetch* fetch, ProductJob& job,
                 Workspace& workspace);
  // Fills the rows of some of a batch's experts in the tables, which start at `first_place`.
  void multiply(const Experts& op, std::span<const int> experts, bool has_shared, int first_place,
                ProductJob& job, Workspace& workspace);

  std::vector<Choice> choices_;   // [row][n_chosen], by rising expert
  std::vector<int> starts_;       // each expert's first place, and then the total
  std::vector<int> source_rows_;  // for each place
  std::vector<int> batch_;        // the experts of a batch that needs no fetching
  std::vector<Product> products_;
  Table hidden_, results_;
  Table next_scores_;
  Table shared_hidden_, shared_results_;  // These two have a row for each token.
};

}  // namespace nybble
