#include "runtime/experts_job.h"

#include <cmath>
#include <numeric>

namespace nybble {

void ExpertsJob::Table::fit(int n_rows, int width) {
  const size_t stride = row_stride(width), n_bytes = std::max(1, n_rows) * stride * sizeof(float);
  // Rows of another width would have left values in this one's padding.
  if (width != rows.width || memory.n_bytes() < n_bytes) memory = Memory(2 * n_bytes);
  rows = {memory.as<float>(), stride, width};
}

void ExpertsJob::group_by_expert(const Experts& op) {
  const int n_experts = int(op.ups.size());
  starts_.assign(n_experts + 1, 0);
  for (Choice& choice : choices_) {
    if (choice.expert != Choice::kNobody) choice.place = starts_[choice.expert + 1]++;
  }
  for (int expert = 0; expert < n_experts; ++expert) starts_[expert + 1] += starts_[expert];
  source_rows_.resize(choices_.size());
  for (int i = 0; i < int(choices_.size()); ++i) {
    if (choices_[i].expert == Choice::kNobody) continue;
    choices_[i].place += starts_[choices_[i].expert];
    source_rows_[choices_[i].place] = i / op.n_chosen;
  }
}

void ExpertsJob::run(const Experts& op, ProductJob& job, Workspace& workspace) {
  choices_.resize(workspace.n_rows() * op.n_chosen);
  const int n_experts = int(op.ups.size());
  const Router router{n_experts, op.n_chosen, op.renormalize, op.sigmoid};
  workspace.for_each_row([&](int row, ThreadScratch&) {
    const auto fill = op.is_routed ? &Router::read : &Router::choose;
    (router.*fill)(workspace.at(op.scores, row), &choices_[row * op.n_chosen]);
  });
  if (workspace.stop.stopped()) return;
  group_by_expert(op);
  std::optional<ExpertStore::Fetch> fetch;
  if (op.store) fetch.emplace(op, starts_, workspace.n_rows(), workspace.stop);
  if (const Lookahead* next = fetch ? fetch->lookahead() : nullptr) {
    next_scores_.fit(1, next->router.weight.n_out);
    products_ = {{&next->router, workspace.buffers[next->source], next_scores_.rows, 1}};
    job.run(products_, true, workspace);
    fetch->guess(next_scores_.rows.data);
  }

  if (n_experts == 0) run_batch(op, 0, 0, nullptr, job, workspace);
  for (int first = 0, end; first < n_experts && !workspace.stop.stopped(); first = end) {
    end = first + 1;
    while (end < n_experts && starts_[end + 1] - starts_[first] <= kMostBatchRows) ++end;
    run_batch(op, first, end, fetch ? &*fetch : nullptr, job, workspace);
  }
}

void ExpertsJob::multiply(const Experts& op, std::span<const int> experts, bool has_shared,
                          int first_place, ProductJob& job, Workspace& workspace) {
  const Rows& source = workspace.buffers[op.source];
  const int n_rows = workspace.n_rows();
  for (const bool is_up : {true, false}) {
    products_.clear();
    for (const int expert : experts) {
      const int row = starts_[expert] - first_place;
      const int n_tokens = starts_[expert + 1] - starts_[expert];
      if (n_tokens == 0) continue;
      if (is_up) {
        // The experts that every row has chosen share one rounded input.
        const int* rows = n_tokens == n_rows ? nullptr : &source_rows_[starts_[expert]];
        products_.push_back({&op.ups[expert], source, hidden_.from(row), n_tokens, rows});
      } else {
        products_.push_back({&op.downs[expert], hidden_.from(row), results_.from(row), n_tokens});
      }
    }
    if (has_shared && is_up) {
      products_.push_back({&op.shared->up, source, shared_hidden_.rows, n_rows});
    } else if (has_shared) {
      products_.push_back({&op.shared->down, shared_hidden_.rows, shared_results_.rows, n_rows});
    }
    if (!products_.empty()) job.run(products_, op.float_input, workspace);
  }
}

void ExpertsJob::run_batch(const Experts& op, int first, int end, ExpertStore::Fetch* fetch,
                           ProductJob& job, Workspace& workspace) {
  const Rows& out = workspace.buffers[op.out];
  const int n_rows = workspace.n_rows(), first_place = starts_[first];
  const bool has_shared = op.shared && end == int(op.ups.size());
  if (end > 0) hidden_.fit(starts_[end] - first_place, op.ups[0].weight.n_out);
  results_.fit(starts_[end] - first_place, out.width);
  if (has_shared) {
    shared_hidden_.fit(n_rows, op.shared->up.weight.n_out);
    shared_results_.fit(n_rows, out.width);
  }

  bool needs_shared = has_shared;
  if (fetch) {
    for (std::span<const int> wave; !(wave = fetch->next(end)).empty(); needs_shared = false) {
      multiply(op, wave, needs_shared, first_place, job, workspace);
    }
  }
  batch_.resize(fetch ? 0 : end - first);
  std::iota(batch_.begin(), batch_.end(), first);
  if (!fetch || needs_shared) multiply(op, batch_, has_shared, first_place, job, workspace);

  workspace.for_each_row([&](int row, ThreadScratch&) {
    float* __restrict total = workspace.at(op.out, row);
    const auto add = [&](float weight, const float* result) {
      for (int i = 0; i < out.width; ++i) total[i] += weight * result[i];
    };
    if (first == 0 && !op.accumulate) std::fill_n(total, out.width, 0.0f);
    for (const Choice& choice : std::span(choices_).subspan(row * op.n_chosen, op.n_chosen)) {
      if (choice.expert < first || choice.expert >= end) continue;
      add(choice.weight, results_.from(choice.place - first_place).data);
    }
    if (!has_shared) return;
    const std::optional<int> score = op.shared->score;
    add(score ? 1 / (1 + std::exp(-*workspace.at(*score, row))) : 1,
        shared_results_.from(row).data);
  });
}

}  // namespace nybble
