#include "arithmetic.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace emulator {
namespace {

float Sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

double Dot(const float* a, const float* b, size_t count) {
  return std::inner_product(a, a + count, b, 0.0);
}

void AddScaled(float* total, float factor, const float* x, size_t count) {
  for (size_t i = 0; i < count; ++i) total[i] += factor * x[i];
}

// Calls `use(where the query is, where its first key is, the step between keys, the scores)`.
template <typename Use>
void ForEachQuery(const Attention& call, Use use) {
  Values scores(call.keys);
  const size_t step = call.key_heads * call.width;
  for (size_t row = 0; row < call.batch * call.queries * call.heads; ++row) {
    const size_t head = row % call.heads, query = row / call.heads % call.queries;
    const size_t batch = row / call.heads / call.queries, at = row * call.width;
    const size_t first = batch * call.keys * step + head * call.key_heads / call.heads * call.width;
    for (size_t key = 0; key < call.keys; ++key) {
      const double score = Dot(&call.query[at], &call.key[first + key * step], call.width);
      scores[key] = score / std::sqrt(call.width) + call.bias(batch, head, query, key);
    }
    use(at, first, step, scores);
  }
}

}  // namespace

Normalised RmsNorm(const Values& x, const Values& weight, float epsilon) {
  Normalised result{Values(x.size())};
  for (size_t row = 0, width = weight.size(); row < x.size(); row += width) {
    const float squares = Dot(&x[row], &x[row], width);
    const float rstd = result.rstd.emplace_back(1 / std::sqrt(squares / width + epsilon));
    for (size_t i = 0; i < width; ++i) result.y[row + i] = x[row + i] * rstd * weight[i];
  }
  return result;
}

NormGrads RmsNormGrad(const Values& x, const Values& weight, const Values& rstd,
                      const Values& grad) {
  const size_t width = weight.size();
  Values x_grad(x.size());
  std::vector<double> weight_grad(width);
  for (size_t row = 0; row < x.size(); row += width) {
    const double scale = rstd[row / width];
    double along = 0;
    for (size_t i = 0; i < width; ++i) along += scale * x[row + i] * grad[row + i] * weight[i];
    for (size_t i = 0; i < width; ++i) {
      const double unit = scale * x[row + i];
      x_grad[row + i] = scale * (grad[row + i] * weight[i] - unit * along / width);
      weight_grad[i] += grad[row + i] * unit;
    }
  }
  return {x_grad, {weight_grad.begin(), weight_grad.end()}};
}

Values Rotate(const Values& x, const Values& cos, const Values& sin, size_t heads, size_t width,
              bool backward) {
  Values y(x.size());
  for (size_t row = 0, half = width / 2; row < x.size(); row += width) {
    const size_t table = row / width / heads * width % cos.size();
    for (size_t i = 0, j = half; i < half; ++i, ++j) {
      const float down = backward ? -sin[table + j] : sin[table + i];
      const float up = backward ? -sin[table + i] : sin[table + j];
      y[row + i] = x[row + i] * cos[table + i] - x[row + j] * down;
      y[row + j] = x[row + j] * cos[table + j] + x[row + i] * up;
    }
  }
  return y;
}

Values Swiglu(const Values& x, size_t half) {
  Values y(x.size() / 2);
  for (size_t i = 0; i < y.size(); ++i) {
    const size_t gate = i + i / half * half;
    y[i] = x[gate] * Sigmoid(x[gate]) * x[gate + half];
  }
  return y;
}

Values SwigluGrad(const Values& x, const Values& grad, size_t half) {
  Values x_grad(x.size());
  for (size_t i = 0; i < grad.size(); ++i) {
    const size_t gate = i + i / half * half;
    const float open = Sigmoid(x[gate]);
    x_grad[gate] = grad[i] * x[gate + half] * open * (1 + x[gate] * (1 - open));
    x_grad[gate + half] = grad[i] * x[gate] * open;
  }
  return x_grad;
}

Attended Attention::Forward() const {
  Attended found{Values(query.size())};
  ForEachQuery(*this, [&](size_t at, size_t first, size_t step, Values& weights) {
    const float peak = found.peaks.emplace_back(*std::max_element(weights.begin(), weights.end()));
    double total = 0;
    for (float& weight : weights) total += weight = std::exp(weight - peak);
    found.totals.push_back(total);
    for (size_t k = 0; k < keys; ++k) {
      AddScaled(&found.output[at], weights[k] / total, &value[first + k * step], width);
    }
  });
  return found;
}

std::vector<Values> Attention::Backward(const Values& grad, const Attended& kept) const {
  std::vector<Values> grads{Values(query.size()), Values(key.size()), Values(value.size())};
  ForEachQuery(*this, [&](size_t at, size_t first, size_t step, Values& weights) {
    const size_t row = at / width;
    for (float& weight : weights) weight = std::exp(weight - kept.peaks[row]) / kept.totals[row];
    const double mean = Dot(&grad[at], &kept.output[at], width);
    for (size_t k = 0, there = first; k < keys; ++k, there += step) {
      const double along = Dot(&grad[at], &value[there], width);
      const float slope = weights[k] * (along - mean) / std::sqrt(width);
      AddScaled(&grads[0][at], slope, &key[there], width);
      AddScaled(&grads[1][there], slope, &query[at], width);
      AddScaled(&grads[2][there], weights[k], &grad[at], width);
    }
  });
  return grads;
}

}  // namespace emulator
