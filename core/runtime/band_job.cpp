#include "runtime/band_job.h"

namespace nybble {

static_assert(kMostBandRows * sizeof(float) <= sizeof(StripSums));

bool BandJob::suits(std::span<const Product> products, bool float_input) {
  for (const Product& product : products) {
    const Projection& projection = *product.projection;
    for (const Matrix* matrix :
         {&projection.weight, projection.gate ? &*projection.gate : nullptr}) {
      if (matrix && (!is_banded(*matrix) || (float_input && !takes_floats(*matrix)))) return false;
    }
  }
  // Costs are in readings of the matrix, beyond what a token costs on strips too. Here each token
  // reads all the scales of rounded inputs; there it pays for a whole product of floats.
  constexpr float kStripsCost = 2.4f;
  const Product& first = products.front();
  if (first.n_tokens <= 2) return true;
  float cost = (takes_floats(first.projection->weight) ? -0.15f : 0.1f) * float(first.n_tokens);
  for (int t = 0; t < first.n_tokens && cost <= kStripsCost; ++t) {
    const float* x = rows_from(first.source, t).data;
    cost += 1 - float(std::count(x, x + first.source.width, 0.0f)) / float(first.source.width);
  }
  return cost <= kStripsCost;
}

double BandJob::run(std::span<const Product> products, Workspace& workspace) {
  constexpr auto kListed = PreparedInputs::Form::kListed;
  inputs_.clear();
  tasks_.clear();
  for (const Product& product : products) {
    const Projection& projection = *product.projection;
    const int input = inputs_.request(product, projection.weight, kListed);
    const int gate = projection.gate ? inputs_.request(product, *projection.gate, kListed) : -1;
    for (int band = 0; band < count_bands(projection.weight); ++band) {
      tasks_.push_back({&product, input, gate, band});
    }
  }
  // Threads start on runs of tasks, so each should get a band of every matrix.
  std::sort(tasks_.begin(), tasks_.end(), [](const Task& a, const Task& b) {
    const int n_a = count_bands(a.product->projection->weight);
    const int n_b = count_bands(b.product->projection->weight);
    return std::pair(a.band * n_b, a.product) < std::pair(b.band * n_a, b.product);
  });
  inputs_.prepare(workspace);

  const int n_tokens = products.front().n_tokens;
  workspace.for_each_item(int(tasks_.size()) * n_tokens, [&](int item, ThreadScratch& scratch) {
    const Task& task = tasks_[item / n_tokens];
    const int token = item % n_tokens;
    const Projection& projection = *task.product->projection;
    const auto multiply = [&](const Matrix& matrix, int input, StripSums sums) {
      workspace.kernels.multiply_band(matrix, task.band, inputs_.list(input, token),
                                      reinterpret_cast<float*>(sums), scratch.kernel_scratch());
    };
    if (projection.gate) multiply(*projection.gate, task.gate_input, scratch.gate_sums);
    multiply(projection.weight, task.weight_input, scratch.sums);

    const Epilogue epilogue = epilogue_of(projection);
    const int n_strips = projection.weight.band_rows / kStripRows, first = task.band * n_strips;
    for (int i = 0; i < std::min(n_strips, count_strips(projection.weight) - first); ++i) {
      workspace.kernels.finish(epilogue, first + i, scratch.sums + i,
                               projection.gate ? scratch.gate_sums + i : nullptr, 1,
                               rows_from(task.product->out, token));
    }
  });

  double n_unread = 0;
  for (const Task& task : tasks_) {
    for (int t = 0; task.band == 0 && t < n_tokens; ++t) {
      for (const int input : {task.weight_input, task.gate_input}) {
        if (input < 0) continue;
        const int n_skipped = task.product->source.width - inputs_.list(input, t).n_active;
        n_unread += double(n_skipped) * task.product->out.width;
      }
    }
  }
  return n_unread;
}

}  // namespace nybble
