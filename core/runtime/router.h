#pragma once

#include <optional>
#include <vector>

namespace nybble {

struct SigmoidRouting {
  std::vector<float> bias;  // or empty
  float factor;
  float epsilon;
};

struct Choice {
  static constexpr int kNobody = -1;

  int expert;
  float weight;
  int place;  // ExpertsJob numbers all choices, with those of one expert together.
};

// Chooses a row's experts from its scores, as the Experts operation in Python states.
struct Router {
  int n_experts;
  int n_chosen;
  bool renormalize;
  const std::optional<SigmoidRouting>& sigmoid;

  // The choices are in the order of their experts. A NaN among them makes the weights NaN.
  void choose(const float* scores, Choice* choices) const;
  // Takes the choices from a row of `n_chosen` experts' numbers and then as many weights.
  void read(const float* routes, Choice* choices) const;
};

}  // namespace nybble
