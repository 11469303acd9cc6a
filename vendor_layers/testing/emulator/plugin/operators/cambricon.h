// After PaddleCustomDevice's backends/mlu/plugin_ops. The types are those that the vendor tests.
#pragma once

#include "call.h"

namespace emulator::cambricon {

inline Tensors Norm(const Tensor& x, const Tensor& gamma, float epsilon) {
  const Call call("rms_norm_mlu", x);
  call.Require(IsHalfOrFloat(x) && gamma.dtype() == x.dtype(), "all float16 or all float32");
  call.Require(EndsWith(x.shape(), gamma.shape()), "a gamma with the shape of the last axes of x");
  const Normalised result = RmsNorm(call.Read(x), call.Read(gamma), epsilon);
  return {call.Like(result.y, x), call.Result(result.rstd, Reduced(x, gamma), DataType::FLOAT32)};
}

inline Tensors NormGrad(const Tensor& grad, const Tensor& x, const Tensor& rstd,
                        const Tensor& gamma) {
  const Call call("rms_norm_mlu_grad", x);
  const auto grads = RmsNormGrad(call.Read(x), call.Read(gamma), call.Read(rstd), call.Read(grad));
  return {call.Like(grads.x, x), call.Like(grads.weight, gamma)};
}

inline Tensors Rope(const Tensor& query, const Tensor& cos, const Tensor& sin) {
  Call call("fused_rope", query);
  const Shape shape = query.shape(), table = cos.shape();
  call.Require(shape.size() == 4 && shape[3] % 2 == 0, "[B, S, N, D] with an even D");
  call.Require(IsHalfOrFloat(query) && cos.dtype() == query.dtype() && sin.dtype() == query.dtype(),
               "all float16 or all float32");
  call.Require(sin.shape() == table &&
                   (table.size() == 2 || (table.size() == 4 && table[0] == 1 && table[2] == 1)),
               "tables of [1, S, 1, D] or [S, D]");
  call.Limit(cos.numel() == shape[1] * shape[3], "tables of the query's length and width");
  if (!call.is_within_limits()) return {call.Like({}, query)};
  // The vendor's operator does this to the caller's tensors.
  for (const Tensor& table : {cos, sin}) Dense(table).Resize({shape[1], shape[3]});
  return {call.Like(Rotated(call, query, cos, sin, /*backward=*/false), query)};
}

inline Tensors RopeGrad(const Tensor& query, const Tensor& grad, const Tensor& cos,
                        const Tensor& sin) {
  const Call call("fused_rope_grad", query);
  return {call.Like(Rotated(call, grad, cos, sin, /*backward=*/true), query)};
}

inline void Register() {
  RegisterNorm("rms_norm_mlu", PD_KERNEL(Norm), PD_KERNEL(NormGrad));
  RegisterRope(PD_KERNEL(Rope), PD_KERNEL(RopeGrad));
}

}  // namespace emulator::cambricon
