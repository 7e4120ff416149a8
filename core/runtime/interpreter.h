#pragma once

#include <limits>
#include <span>
#include <vector>

#include "runtime/attention_job.h"
#include "runtime/band_job.h"
#include "runtime/experts_job.h"
#include "runtime/gated_job.h"

namespace nybble {

// One sequence's share of a step.
struct Chunk {
  std::vector<int> tokens;
  int start;                                      // the first token's position
  std::vector<int> pages;                         // for every position up to the last token's
  int n_logits;                                   // for the last tokens
  int n_dense = std::numeric_limits<int>::max();  // the first sparse position
};

// Of the matrices that can skip weights, summed over all tokens so far.
struct WeightCounts {
  double n_unread = 0;
  double n_weights = 0;
};

// Runs a Program, one step at a time. Not thread-safe.
class Interpreter {
 public:
  Interpreter(Program program, const KernelSet& kernels, ThreadPool& pool);

  KVPages& pages() { return workspace_.pages; }
  int n_vocab() const { return program_.buffer_widths[program_.logits]; }

  // Stores the chunks' keys and values, and fills `logits`, [sum of n_logits, n_vocab]. Returns
  // false if `should_stop`, which must not throw, ended the step early.
  bool step(std::span<const Chunk> chunks, std::span<float> logits,
            const std::function<bool()>& should_stop);

  // A step in pieces. `logits` must last until the last piece has run.
  void begin(std::span<const Chunk> chunks, std::span<float> logits);
  bool run(int first_operation, int end_operation, const std::function<bool()>& should_stop);
  int n_operations() const { return int(program_.operations.size()); }
  int n_rows() const { return workspace_.n_rows(); }
  const Rows& buffer(int index) const;  // not the logits, which are the caller's

  const WeightCounts& weight_counts() const { return weight_counts_; }
  // The time that each operation has taken in all steps so far.
  const std::vector<double>& operation_seconds() const { return operation_seconds_; }

 private:
  void set_rows(std::span<const Chunk> chunks, size_t n_logit_rows);
  Rows thinned(const Linear& op);
  void run(const Embed& op);
  void run(const Norm& op);
  void run(const Linear& op);
  void run(const Experts& op) { experts_.run(op, product_job_, workspace_); }
  void run(const StoreKV& op) { attention_.store(op, workspace_); }
  void run(const Attend& op) { attention_.attend(op, workspace_); }
  void run(const KeepWanted& op);

  const Program program_;
  Workspace workspace_;
  ProductJob product_job_;
  BandJob band_job_;
  GatedJob gated_job_;
  std::vector<Product> products_;
  Memory thinned_;
  WeightCounts weight_counts_;
  ExpertsJob experts_;
  AttentionJob attention_;
  std::vector<Memory> buffer_memory_;
  std::vector<uint8_t*> page_tables_;  // the chunks', end to end
  std::vector<double> operation_seconds_;
};

}  // namespace nybble
