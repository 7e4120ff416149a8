#pragma once

#include <span>
#include <vector>

#include "runtime/attention_job.h"
#include "runtime/experts_job.h"

namespace nybble {

// One sequence's share of a step.
struct Chunk {
  std::vector<int> tokens;
  int start;               // the first token's position
  std::vector<int> pages;  // for every position up to the last token's
  int n_logits;            // for the last tokens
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

  // The time that each operation has taken in all steps so far.
  const std::vector<double>& operation_seconds() const { return operation_seconds_; }

 private:
  void set_rows(std::span<const Chunk> chunks, size_t n_logit_rows);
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
  std::vector<Product> products_;
  ExpertsJob experts_;
  AttentionJob attention_;
  std::vector<Memory> buffer_memory_;
  std::vector<uint8_t*> page_tables_;  // the chunks', end to end
  std::vector<double> operation_seconds_;
};

}  // namespace nybble
