// After PaddleCustomDevice's backends/sdaa/sdaa_ext.
#pragma once

#include "call.h"

namespace emulator::tecorigin {

inline void RequireFloat32(const Call& call, const Tensors& tensors) {
  for (const Tensor& x : tensors) call.Require(x.dtype() == DataType::FLOAT32, "float32");
}

inline Tensors Norm(const Tensor& x, const Tensor& scale, float epsilon) {
  const Call call("custom_fused_rms_norm", x);
  RequireFloat32(call, {x, scale});
  call.Require(x.shape().size() <= 4, "at most 4 axes");
  call.Require(scale.shape().size() == 1 && EndsWith(x.shape(), scale.shape()),
               "a 1-D scale as wide as x");
  const Normalised result = RmsNorm(call.Read(x), call.Read(scale), epsilon);
  const auto rows = static_cast<int64_t>(result.rstd.size());
  return {call.Like(result.y, x), call.Result(result.rstd, {rows}, DataType::FLOAT32)};
}

inline Tensors NormGrad(const Tensor& x, const Tensor& scale, const Tensor& rstd,
                        const Tensor& grad) {
  const Call call("custom_fused_rms_norm_grad", x);
  RequireFloat32(call, {grad});
  const auto grads = RmsNormGrad(call.Read(x), call.Read(scale), call.Read(rstd), call.Read(grad));
  return {call.Like(grads.x, x), call.Like(grads.weight, scale)};
}

template <bool kBackward>
Tensors Rope(const Tensor& q, const Tensor& k, const Tensor& cos, const Tensor& sin) {
  if (!q.initialized() || !k.initialized()) Reject("the rotary needs gradients for both results.");
  Call call(std::string("custom_fused_rotary_position_embedding") + (kBackward ? "_grad" : ""), q);
  RequireFloat32(call, {q, k, cos, sin});
  for (const Tensor& x : {q, k, cos, sin}) {
    call.Require(x.shape().size() == 4 && x.dims()[3] == 128, "4 axes, the last of 128");
  }
  call.Require(q.shape() == k.shape(), "q and k of one shape");
  call.Require(cos.dims()[2] == 1 && sin.dims()[2] == 1, "tables with one head");
  call.Limit(cos.shape() == Shape{1, q.dims()[1], 1, 128} && sin.shape() == cos.shape(),
             "[1, S, 1, D] tables");
  if (!call.is_within_limits()) return {call.Like({}, q), call.Like({}, k)};
  return {call.Like(Rotated(call, q, cos, sin, kBackward), q),
          call.Like(Rotated(call, k, cos, sin, kBackward), k)};
}

inline Tensors Gate(const Tensor& x) {
  const Call call("custom_swiglu", x);
  RequireFloat32(call, {x});
  call.Require(x.shape().size() == 3 && x.dims()[2] % 2 == 0, "exactly 3 axes, the last even");
  const int64_t half = x.dims()[2] / 2;
  return {call.Result(Swiglu(call.Read(x), half), {x.dims()[0], x.dims()[1], half}, x.dtype())};
}

inline Tensors GateGrad(const Tensor& x, const Tensor& grad) {
  const Call call("custom_swiglu_grad", x);
  RequireFloat32(call, {grad});
  return {call.Like(SwigluGrad(call.Read(x), call.Read(grad), x.dims()[2] / 2), x)};
}

inline void Register() {
  Forward("custom_fused_rms_norm")
      .Inputs({"x", "scale"})
      .Outputs({"y", "invvar"})
      .Attrs({"epsilion: float"})  // the vendor's spelling
      .SetKernelFn(PD_KERNEL(Norm));
  Backward("custom_fused_rms_norm")
      .Inputs({"x", "scale", "invvar", Grad("y")})
      .Outputs({Grad("x"), Grad("scale")})
      .SetKernelFn(PD_KERNEL(NormGrad));
  Forward("custom_fused_rotary_position_embedding")
      .Inputs({"q", "k", "cos", "sin"})
      .Outputs({"q_out", "k_out"})
      .SetKernelFn(PD_KERNEL(Rope<false>));
  Backward("custom_fused_rotary_position_embedding")
      .Inputs({Grad("q_out"), Grad("k_out"), "cos", "sin"})
      .Outputs({Grad("q"), Grad("k")})
      .SetKernelFn(PD_KERNEL(Rope<true>));
  Forward("custom_swiglu").Inputs({"x"}).Outputs({"x_out"}).SetKernelFn(PD_KERNEL(Gate));
  Backward("custom_swiglu")
      .Inputs({"x", Grad("x_out")})
      .Outputs({Grad("x")})
      .SetKernelFn(PD_KERNEL(GateGrad));
}

}  // namespace emulator::tecorigin
