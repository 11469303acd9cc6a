// What the vendors' operators compute, in float32 on flat values.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

namespace emulator {

using Values = std::vector<float>;

struct Normalised {
  Values y, rstd;
};
Normalised RmsNorm(const Values& x, const Values& weight, float epsilon);

struct NormGrads {
  Values x, weight;
};
NormGrads RmsNormGrad(const Values& x, const Values& weight, const Values& rstd, const Values& grad);

// Half rotation of [B, S, heads, width] by [S, width] tables, or with `backward` its gradient.
Values Rotate(const Values& x, const Values& cos, const Values& sin, size_t heads, size_t width,
              bool backward);

// Of rows that are a gate and then an up value, each `half` wide.
Values Swiglu(const Values& x, size_t half);
Values SwigluGrad(const Values& x, const Values& grad, size_t half);

// What attention's gradient reads. The statistics are [batch, sequence, heads].
struct Attended {
  Values output, peaks, totals;
};

// On [batch, sequence, heads, width]. A query that sees no key gives NaN.
struct Attention {
  size_t batch, queries, keys, heads, key_heads, width;
  Values query, key, value;
  std::function<float(size_t batch, size_t head, size_t query, size_t key)> bias;

  Attended Forward() const;
  // Of the query, key and value.
  std::vector<Values> Backward(const Values& grad, const Attended& kept) const;
};

}  // namespace emulator
