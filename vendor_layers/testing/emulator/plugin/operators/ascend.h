// After PaddleCustomDevice's backends/npu/custom_op, and CANN's documents of the kernels behind it.
// The plug-in drops the status of every kernel here but the rotary one.
#pragma once

#include <cstring>

#include "call.h"

namespace emulator::ascend {

constexpr int64_t kWindow = 65536;

inline const std::string& Chip() {
  static const auto* chip = new std::string(CallPython("chip"));
  return *chip;
}

inline bool IsFloat(const Tensor& x) { return Is16Bit(x.dtype()) || x.dtype() == DataType::FLOAT32; }

inline Tensors Norm(const Tensor& x, const Tensor& gamma, float epsilon) {
  Call call("rms_norm_npu", x);
  call.Limit(IsFloat(x) && x.dtype() == gamma.dtype(), "x and gamma of one type of up to 32 bits");
  call.Limit(EndsWith(x.shape(), gamma.shape()), "a gamma with the shape of the last axes of x");
  Normalised result;
  if (call.is_within_limits()) result = RmsNorm(call.Read(x), call.Read(gamma), epsilon);
  return {call.Result(result.y, x.shape(), gamma.dtype()),
          call.Result(result.rstd, Reduced(x, gamma), DataType::FLOAT32)};
}

inline Tensors NormGrad(const Tensor& grad, const Tensor& x, const Tensor& rstd,
                        const Tensor& gamma) {
  Call call("rms_norm_npu_grad", x);
  call.Limit(EndsWith(x.shape(), gamma.shape()), "a gamma with the shape of the last axes of x");
  NormGrads grads;
  if (call.is_within_limits()) {
    grads = RmsNormGrad(call.Read(x), call.Read(gamma), call.Read(rstd), call.Read(grad));
  }
  return {call.Like(grads.x, x), call.Result(grads.weight, gamma.shape(), DataType::FLOAT32)};
}

inline Tensors Rope(const Tensor& query, const Tensor& cos, const Tensor& sin) {
  const Call call("fused_rope", query);
  const Shape shape = query.shape();
  call.Require(shape.size() == 4 && shape[3] % 64 == 0, "[B, S, N, D] with D a multiple of 64");
  call.Require(cos.shape() == Shape{1, shape[1], 1, shape[3]} && sin.shape() == cos.shape(),
               "[1, S, 1, D] tables");
  call.Require(IsFloat(query) && cos.dtype() == query.dtype() && sin.dtype() == query.dtype(),
               "tensors of one type of up to 32 bits");
  call.Require(shape[0] < 1000 && shape[2] < 1000 && shape[3] < 896, "B, N < 1000 and D < 896");
  const char* jit = std::getenv("FLAGS_npu_jit_compile");
  call.Require(shape[3] == 128 || (jit && !std::strchr("tTyY1", jit[0])),
               "D = 128, unless FLAGS_npu_jit_compile is 0");
  return {call.Like(Rotated(call, query, cos, sin, /*backward=*/false), query)};
}

inline Tensors RopeGrad(const Tensor& query, const Tensor& grad, const Tensor& cos,
                        const Tensor& sin) {
  const Call call("fused_rope_grad", query);
  call.Require(query.dims()[0] * query.dims()[2] <= 1024, "B * N <= 1024");
  return {call.Like(Rotated(call, grad, cos, sin, /*backward=*/true), query)};
}

// Nothing if the call is beyond the kernel's limits.
inline std::optional<Attention> Admit(Call& call, const Tensor& query, const Tensor& key,
                                      const Tensor& value, const Maybe& given_mask, bool causal,
                                      bool cuts_future) {
  const Shape q = query.shape(), k = key.shape();
  call.Limit(Chip() != "a3", "a chip for which every CANN release lists it, which A3 is not");
  call.Limit(key.dtype() == query.dtype() && value.dtype() == query.dtype(), "tensors of one type");
  call.Limit(AreAttentionShapes(q, k, value.shape()),
             "[B, S, N, D] with one B and D, and keys like the values whose N divides the query's");
  if (!call.is_within_limits()) return std::nullopt;
  call.Limit(q[0] <= 2 << 20 && std::max(q[1], k[1]) <= 1 << 20 && q[2] <= 256 && q[3] <= 768,
             "B <= 2M, S <= 1M, N <= 256 and D <= 768");
  call.Limit(!causal || q[1] == k[1], "as many queries as keys, since causal builds a square mask");
  const Maybe mask = causal ? Maybe() : given_mask;
  const Shape allowed[] = {
      {q[1], k[1]}, {1, 1, q[1], k[1]}, {q[0], 1, q[1], k[1]}, {q[0], q[2], q[1], k[1]}};
  call.Limit(!mask || std::count(allowed, allowed + 4, mask->shape()),
             "a mask of [Sq, Sk], [1, 1, Sq, Sk], [B, 1, Sq, Sk] or [B, N, Sq, Sk]");
  if (!call.is_within_limits()) return std::nullopt;
  Attention attention = AttentionOf(call, query, key, value);
  const bool has_window = causal || mask, has_heads = mask && mask->shape() == allowed[3];
  const int64_t ahead = causal || cuts_future ? 0 : kWindow;
  attention.bias = [=, hides = mask ? call.Read(*mask) : Values()](int64_t batch, int64_t head,
                                                                   int64_t row, int64_t column) {
    const size_t at = ((has_heads ? batch * q[2] + head : batch) * q[1] + row) * k[1] + column;
    const bool is_outside = has_window && (column < row - kWindow || column > row + ahead);
    return is_outside || (!hides.empty() && hides[at % hides.size()]) ? -INFINITY : 0.0f;
  };
  return attention;
}

inline Tensors Flash(const Tensor& query, const Tensor& key, const Tensor& value, const Maybe&,
                     const Maybe& mask, const Maybe&, const Maybe&, float dropout, bool causal,
                     bool, bool, bool cuts_future, bool is_varlen) {
  Call call("flash_attention_npu", query);
  if (is_varlen) Fail("is_varlen is not emulated. Pad the sequences and pass a mask.");
  call.Require(query.shape().size() == 4, "[B, S, N, D]");
  call.Require(Is16Bit(query.dtype()) && Is16Bit(key.dtype()) && Is16Bit(value.dtype()),
               "float16 or bfloat16");
  call.Require(causal || !mask || mask->dtype() == DataType::BOOL, "a bool mask, where True hides");
  call.Require(dropout == 0, "a dropout of 0: the card would apply it in backward only");
  const auto attention = Admit(call, query, key, value, mask, causal, cuts_future);
  const Shape statistics{query.dims()[0], query.dims()[2], query.dims()[1], 8};
  return {call.Like(attention ? attention->Forward() : Values(), query),
          call.Unwritten(statistics, DataType::FLOAT32),
          call.Unwritten(statistics, DataType::FLOAT32),
          call.Unwritten({1}, query.dtype()),
          call.Unwritten({1}, DataType::INT64),
          call.Unwritten({1}, DataType::INT64),
          call.Unwritten({1}, DataType::INT64)};
}

inline Tensors FlashGrad(const Tensor& query, const Tensor& key, const Tensor& value,
                         const Tensor& grad, const Maybe& mask, bool causal, bool cuts_future) {
  Call call("flash_attention_npu_grad", query);
  const auto attention = Admit(call, query, key, value, mask, causal, cuts_future);
  const auto grads = attention ? attention->Backward(call.Read(grad)) : std::vector<Values>(3);
  return {call.Like(grads[0], query), call.Like(grads[1], key), call.Like(grads[2], value)};
}

inline Tensors Flash2024(const Tensor& query, const Tensor& key, const Tensor& value,
                         const Maybe& seed, const Maybe& mask, float dropout, bool causal,
                         bool return_softmax, bool is_test, bool cuts_future) {
  return Flash(query, key, value, seed, mask, {}, {}, dropout, causal, return_softmax, is_test,
               cuts_future, false);
}

inline void RegisterFlash() {
  using paddle::Optional;
  std::vector<std::string> inputs{"query", "key", "value", Optional("fixed_seed_offset"),
                                  Optional("attn_mask")};
  std::vector<std::string> attributes{"dropout: float", "causal: bool", "return_softmax: bool",
                                      "is_test: bool", "is_triangle_upper_mask: bool"};
  const bool is_old = CallPython("attention_signature") == "2024";
  if (!is_old) {
    inputs.insert(inputs.end(), {Optional("actual_seq_q_len"), Optional("actual_seq_kv_len")});
    attributes.push_back("is_varlen: bool");
  }
  Forward("flash_attention_npu")
      .Inputs(std::move(inputs))
      .Outputs({"attention_score", "softmax_max", "softmax_sum", "softmax_out", "seed", "offset",
                "numel"})
      .Attrs(std::move(attributes))
      .SetKernelFn(is_old ? PD_KERNEL(Flash2024) : PD_KERNEL(Flash));
  Backward("flash_attention_npu")
      .Inputs({"query", "key", "value", Grad("attention_score"), Optional("attn_mask")})
      .Outputs({Grad("query"), Grad("key"), Grad("value")})
      .Attrs({"causal: bool", "is_triangle_upper_mask: bool"})
      .SetKernelFn(PD_KERNEL(FlashGrad));
}

inline void Register() {
  RegisterFlash();
  RegisterNorm("rms_norm_npu", PD_KERNEL(Norm), PD_KERNEL(NormGrad));
  RegisterRope(PD_KERNEL(Rope), PD_KERNEL(RopeGrad));
}

}  // namespace emulator::ascend
