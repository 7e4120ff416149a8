#include "runtime/router.h"

#include <algorithm>
#include <cmath>

namespace nybble {
namespace {

// A tie goes to the lower index.
template <class Rank>
void take_highest(const Router& router, const Rank& rank_of, Choice* choices) {
  int n_kept = 0;
  for (int expert = 0; expert < router.n_experts; ++expert) {
    const float rank = rank_of(expert);
    if (n_kept == router.n_chosen && !(rank > choices[n_kept - 1].weight)) continue;
    int place = n_kept < router.n_chosen ? n_kept++ : n_kept - 1;
    for (; place > 0 && rank > choices[place - 1].weight; --place)
      choices[place] = choices[place - 1];
    choices[place] = {expert, rank, 0};
  }
  std::sort(choices, choices + n_kept, [](Choice a, Choice b) { return a.expert < b.expert; });
}

void choose_by_softmax(const Router& router, const float* scores, Choice* choices) {
  take_highest(router, [&](int expert) { return scores[expert]; }, choices);
  float largest = choices[0].weight, total = 0;
  for (int i = 1; i < router.n_chosen; ++i) largest = std::max(largest, choices[i].weight);
  for (int i = 0; i < (router.renormalize ? router.n_chosen : router.n_experts); ++i) {
    total += std::exp(scores[router.renormalize ? choices[i].expert : i] - largest);
  }
  for (int i = 0; i < router.n_chosen; ++i) {
    choices[i].weight = std::exp(scores[choices[i].expert] - largest) / total;
  }
}

void choose_by_sigmoid(const Router& router, const float* scores, Choice* choices) {
  const SigmoidRouting& routing = *router.sigmoid;
  const auto sigmoid = [&](int expert) { return 1 / (1 + std::exp(-scores[expert])); };
  const auto rank = [&](int expert) {
    return sigmoid(expert) + (routing.bias.empty() ? 0 : routing.bias[expert]);
  };
  take_highest(router, rank, choices);
  float total = 0;
  for (int i = 0; i < router.n_chosen; ++i) total += choices[i].weight = sigmoid(choices[i].expert);
  const float divisor = router.renormalize ? total + routing.epsilon : 1;
  for (int i = 0; i < router.n_chosen; ++i)
    choices[i].weight = choices[i].weight / divisor * routing.factor;
}

}  // namespace

void Router::choose(const float* scores, Choice* choices) const {
  (sigmoid ? choose_by_sigmoid : choose_by_softmax)(*this, scores, choices);
}

void Router::read(const float* routes, Choice* choices) const {
  for (int i = 0; i < n_chosen; ++i) {
    const bool is_expert = routes[i] >= 0 && routes[i] < float(n_experts);
    choices[i] = {is_expert ? int(routes[i]) : Choice::kNobody, routes[n_chosen + i], 0};
  }
}

}  // namespace nybble
