// After PaddleCustomDevice's backends/gcu/custom_op. The types are those that the vendor tests.
// None has a gradient.
#pragma once

#include "call.h"

namespace emulator::enflame {

inline Tensor Normed(const Call& call, const Values& values, const Tensor& x, const Tensor& weight,
                     float epsilon) {
  call.Require(IsHalfOrFloat(x) && weight.dtype() == x.dtype(), "all float16 or all float32");
  call.Require(x.shape().size() > 1 && weight.shape() == Shape{x.shape().back()},
               "rows, and a 1-D weight as wide as they are");
  return call.Like(RmsNorm(values, call.Read(weight), epsilon).y, x);
}

inline Tensors Norm(const Tensor& x, const Tensor& weight, float epsilon) {
  const Call call("rms_norm_gcu", x);
  return {Normed(call, call.Read(x), x, weight, epsilon)};
}

inline Tensors AddNorm(const Tensor& x, const Tensor& residual, const Tensor& weight,
                       float epsilon) {
  const Call call("fused_add_rms_norm_op", x);
  call.Require(residual.shape() == x.shape() && residual.dtype() == x.dtype(), "a residual like x");
  Values total = call.Read(x);
  const Values addend = call.Read(residual);
  std::transform(total.begin(), total.end(), addend.begin(), total.begin(), std::plus<>());
  return {Normed(call, total, x, weight, epsilon), call.Like(total, x)};
}

// In place. A row of the table is D / 2 cosines and then D / 2 sines.
inline Tensors Rope(const Tensor& query, const Tensor& key, const Tensor& table,
                    const Tensor& positions, bool is_neox, int64_t head_size) {
  Call call("fused_rotary_embedding_gcu", query);
  call.Require(table.shape().size() == 2, "a table of [positions, D]");
  call.Require(positions.dtype() == DataType::INT64, "int64 positions");
  const int64_t width = query.shape().size() > 2 ? query.shape().back() : head_size;
  const Values angles = call.Read(table), places = call.Read(positions);
  call.Require(width > 0 && width % 2 == 0 && table.dims()[1] == width, "a table of the even D");
  for (const Tensor& x : {query, key}) {
    call.Require(x.dtype() == DataType::FLOAT32 && table.dtype() == x.dtype(), "float32");
    call.Require(x.shape().size() > 1 && x.shape().size() < 5, "2 to 4 axes");
    const int64_t tokens = x.dims()[0] * (x.shape().size() == 4 ? x.dims()[1] : 1);
    call.Require(tokens > 0 && tokens == positions.numel() && x.numel() / tokens % width == 0,
                 "whole heads, and a position for each token");
    Values values = call.Read(x);
    for (int64_t row = 0, half = width / 2; row < x.numel(); row += width) {
      const auto place = static_cast<int64_t>(places[row / (x.numel() / tokens)]);
      call.Require(0 <= place && place < table.dims()[0], "positions within the table");
      for (int64_t i = 0; i < half; ++i) {
        float& a = values[row + (is_neox ? i : 2 * i)];
        float& b = values[row + (is_neox ? i + half : 2 * i + 1)];
        const float cos = angles[place * width + i], sin = angles[place * width + half + i];
        std::tie(a, b) = std::pair(a * cos - b * sin, b * cos + a * sin);
      }
    }
    call.Write(values, x);
  }
  return {query, key};
}

// It ignores `causal`.
inline Tensors Flash(const Tensor& query, const Tensor& key, const Tensor& value, const Maybe& mask,
                     float dropout, bool, bool is_test) {
  const Call call("fused_sdp_flash_attention_gcu", query);
  call.Require(is_test && dropout == 0, "is_test=True and no dropout");
  call.Require(mask.is_initialized(), "a mask");
  for (const Tensor& x : {query, key, value, *mask}) {
    call.Require(x.dtype() == DataType::FLOAT16, "float16");
  }
  const Shape q = query.shape(), k = key.shape();
  call.Require(AreAttentionShapes(q, k, value.shape()) && q[2] == k[2],
               "[B, S, N, D] with one B, N and D");
  call.Require(mask->shape() == Shape{q[0], 1, q[1], k[1]}, "a mask of [B, 1, Sq, Sk]");
  Attention attention = AttentionOf(call, query, key, value);
  attention.bias = [&, bias = call.Read(*mask)](size_t batch, size_t, size_t row, size_t column) {
    return bias[(batch * q[1] + row) * k[1] + column];
  };
  return {call.Like(attention.Forward().output, query)};
}

inline void Register() {
  Forward("rms_norm_gcu")
      .Inputs({"x", "weight"})
      .Outputs({"out"})
      .Attrs({"epsilon: float"})
      .SetKernelFn(PD_KERNEL(Norm));
  Forward("fused_add_rms_norm_op")
      .Inputs({"x", "residual", "weight"})
      .Outputs({"out", "residual_out"})
      .Attrs({"epsilon: float"})
      .SetKernelFn(PD_KERNEL(AddNorm));
  Forward("fused_rotary_embedding_gcu")
      .Inputs({"query", "key", "cos_sin_table", "positions"})
      .Outputs({"query_out", "key_out"})
      .Attrs({"is_neox: bool", "head_size: int64_t"})
      .SetKernelFn(PD_KERNEL(Rope));
  Forward("fused_sdp_flash_attention_gcu")
      .Inputs({"query", "key", "value", paddle::Optional("attn_mask")})
      .Outputs({"attention_out"})
      .Attrs({"dropout: float", "causal: bool", "is_test: bool"})
      .SetKernelFn(PD_KERNEL(Flash));
}

}  // namespace emulator::enflame
