"""The activations as WGSL, which a shader chooses among by number."""

from __future__ import annotations

_FORMULAS = {
    None: "x",
    "silu": "x * sigmoid(x)",
    "gelu": "gelu(x)",
    "gelu_tanh": "x * sigmoid((x * x * 0.044715 + 1) * x * 1.5957691)",
    "relu": "relu(x)",
    "relu2": "relu(x) * x",
    "clamped_swiglu": "cut_off(x, SWIGLU_LIMIT) * sigmoid(1.702 * cut_off(x, SWIGLU_LIMIT))",
    "sigmoid": "sigmoid(x)",
}
ACTIVATIONS = tuple(_FORMULAS)
_CASES = "".join(f"    case {i}u: {{ return {y}; }}\n" for i, y in enumerate(_FORMULAS.values()))

# A GPU's min and max may drop a NaN, which must reach the logits. So these compare and select.
ACTIVATIONS_WGSL = f"""
const SWIGLU_LIMIT = 7.0;
fn cut_off(x: f32, most: f32) -> f32 {{ return select(x, most, x > most); }}
fn clip(x: f32, limit: f32) -> f32 {{ return select(x, sign(x) * limit, abs(x) > limit); }}
fn sigmoid(x: f32) -> f32 {{ return 1 / (1 + exp(cut_off(-x, 60.0))); }}
fn relu(x: f32) -> f32 {{ return select(x, 0.0, x < 0); }}

// Some drivers' tanh overflows, and it is 1 in float32 well before 10.
fn soften(x: f32, cap: f32) -> f32 {{ return cap * tanh(clip(x / cap, 10.0)); }}

// Uses formula 7.1.26 of Abramowitz and Stegun for erfc, which is within 1.5e-7.
fn gelu(x: f32) -> f32 {{
  let z = min(abs(x) * 0.70710678, 9.0);
  let t = 1 / (z * 0.3275911 + 1);
  let series = (((1.061405429 * t - 1.453152027) * t + 1.421413741) * t - 0.284496736) * t;
  let tail = (series + 0.254829592) * t * exp(-z * z) * 0.5;
  return x * select(1 - tail, tail, x < 0);
}}

fn activate(activation: u32, x: f32) -> f32 {{
  switch (activation) {{
{_CASES}    default: {{ return x; }}
  }}
}}
"""
