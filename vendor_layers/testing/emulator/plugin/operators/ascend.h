// After PaddleCustomDevice's backends/npu/custom_op, and CANN's documents of the kernels behind it.
// The plug-in drops the status of every kernel here but the rotary one.
#pragma once

#include <cstring>
#include <numeric>

#include "call.h"
#include "paddle/phi/core/tensor_utils.h"

namespace emulator::ascend {

constexpr int64_t kWindow = 65536;
constexpr int64_t kCopies = 8;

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

// As the plug-in does it: the host waits for the device.
inline DenseTensor CopiedToHost(const Tensor& tensor) {
  DenseTensor copy;
  const auto* context = phi::DeviceContextPool::Instance().Get(tensor.place());
  phi::Copy(*context, Dense(tensor), phi::CPUPlace(), /*blocking=*/true, &copy);
  return copy;
}

// The sequences of a call with is_varlen, whose tensors are [T, N, D].
class Sequences {
 public:
  Sequences(const Maybe& query_ends, const Maybe& key_ends, bool is_varlen) {
    if (!is_varlen) return;
    if (!query_ends || !key_ends) {
      Reject("flash_attention_npu needs actual_seq_q_len and actual_seq_kv_len with is_varlen.");
    }
    queries_ = Lengths(*query_ends), keys_ = Lengths(*key_ends);
  }

  // Lists of different lengths select the other kernel, without an error.
  bool is_packed() const { return !queries_.empty() && queries_.size() == keys_.size(); }

  // One attention for each sequence, or none if the call is beyond the kernel's limits.
  std::vector<Attention> Admit(Call& call, const Tensor& query, const Tensor& key,
                               const Tensor& value, const Maybe& given_mask, bool causal,
                               bool cuts_future) const {
    const Shape q = query.shape(), k = key.shape();
    call.Limit(Chip() == "a2", "a chip for which every CANN release lists is_varlen, which is A2");
    call.Limit(key.dtype() == query.dtype() && value.dtype() == query.dtype(), "tensors of one type");
    call.Limit(AreAttentionShapes(AsBatch(q), AsBatch(k), AsBatch(value.shape())),
               "[T, N, D] with one D, and keys like the values whose N divides the query's");
    if (!call.is_within_limits()) return {};
    call.Limit(queries_.size() <= 2048 && std::max(q[0], k[0]) <= 1 << 20 && q[1] <= 256 &&
                   q[2] <= 768,
               "at most 2K sequences, T <= 1M, N <= 256 and D <= 768");
    call.Limit(Covers(queries_, q[0]) && Covers(keys_, k[0]), "cumulative lengths that end at T");
    const Maybe mask = causal ? Maybe() : given_mask;
    const int64_t columns = Longest(keys_);
    call.Limit(!mask || mask->shape() == Shape{Longest(queries_), columns},
               "a mask of the longest query by the longest key");
    if (!call.is_within_limits()) return {};
    const auto hides = std::make_shared<Values>(mask ? call.Read(*mask) : Values());
    for (auto row = hides->begin(); row != hides->end(); row += columns) {
      call.Limit(std::count(row, row + columns, 0.0f), "a mask that hides no whole row");
    }
    const bool has_window = causal || mask;
    const int64_t ahead = causal || cuts_future ? 0 : kWindow;
    const auto bias = [=](int64_t, int64_t, int64_t row, int64_t column) {
      const bool is_outside = has_window && (column < row - kWindow || column > row + ahead);
      return is_outside || (!hides->empty() && (*hides)[row * columns + column]) ? -INFINITY : 0.0f;
    };
    const Values queries = call.Read(query), keys = call.Read(key), values = call.Read(value);
    const size_t heads = q[1], key_heads = k[1], width = q[2];
    std::vector<Attention> each;
    for (size_t n = 0, of_query = 0, of_key = 0; n < queries_.size(); ++n) {
      const size_t rows = queries_[n], seen = keys_[n];
      call.Limit(seen || !rows, "a key in each sequence that has a query");
      const size_t query_size = rows * heads * width, key_size = seen * key_heads * width;
      each.push_back({1, rows, seen, heads, key_heads, width, Part(queries, of_query, query_size),
                      Part(keys, of_key, key_size), Part(values, of_key, key_size), bias});
      of_query += query_size, of_key += key_size;
    }
    return call.is_within_limits() ? each : std::vector<Attention>();
  }

  static Values Part(const Values& all, size_t start, size_t size) {
    return {all.begin() + start, all.begin() + start + size};
  }

 private:
  static Shape Lengths(const Tensor& ends) {
    if (ends.dtype() != DataType::INT32) Reject("flash_attention_npu needs int32 lengths.");
    const DenseTensor copy = CopiedToHost(ends);
    Shape lengths(copy.data<int>(), copy.data<int>() + copy.numel());
    std::adjacent_difference(lengths.begin(), lengths.end(), lengths.begin());
    return lengths;
  }
  static Shape AsBatch(Shape shape) {
    shape.insert(shape.begin(), 1);
    return shape;
  }
  static int64_t Longest(const Shape& lengths) {
    return *std::max_element(lengths.begin(), lengths.end());
  }
  static bool Covers(const Shape& lengths, int64_t tokens) {
    return *std::min_element(lengths.begin(), lengths.end()) >= 0 &&
           std::accumulate(lengths.begin(), lengths.end(), int64_t{0}) == tokens;
  }

  Shape queries_, keys_;
};

inline std::vector<Attention> AdmitEither(Call& call, const Sequences& sequences,
                                          const Tensor& query, const Tensor& key,
                                          const Tensor& value, const Maybe& mask, bool causal,
                                          bool cuts_future) {
  if (sequences.is_packed()) {
    return sequences.Admit(call, query, key, value, mask, causal, cuts_future);
  }
  const auto attention = Admit(call, query, key, value, mask, causal, cuts_future);
  return attention ? std::vector<Attention>{*attention} : std::vector<Attention>();
}

inline void Append(Values& all, const Values& more) {
  all.insert(all.end(), more.begin(), more.end());
}

// Where the kernel has the statistic of a row of [B, S, N]: in [B, N, S, 8], eight times over.
inline size_t PlaceOfStatistic(const Shape& query, size_t row) {
  const size_t tokens = query[1], heads = query[2];
  return ((row / heads / tokens * heads + row % heads) * tokens + row / heads % tokens) * kCopies;
}

inline Values WrittenStatistics(const Shape& query, const Values& rows) {
  Values written(rows.size() * kCopies);
  for (size_t row = 0; row < rows.size(); ++row) {
    std::fill_n(&written[PlaceOfStatistic(query, row)], kCopies, rows[row]);
  }
  return written;
}

// Each copy serves some of the kernel's lanes, so one that differs spoils the row.
inline Values ReadStatistics(const Shape& query, const Values& written) {
  Values rows(written.size() / kCopies);
  for (size_t row = 0; row < rows.size(); ++row) {
    const float* copies = &written[PlaceOfStatistic(query, row)];
    rows[row] = std::count(copies, copies + kCopies, *copies) == kCopies ? *copies : NAN;
  }
  return rows;
}

inline Tensors Flash(const Tensor& query, const Tensor& key, const Tensor& value, const Maybe&,
                     const Maybe& mask, const Maybe& query_ends, const Maybe& key_ends,
                     float dropout, bool causal, bool, bool, bool cuts_future, bool is_varlen) {
  const Sequences sequences(query_ends, key_ends, is_varlen);
  Call call("flash_attention_npu", query);
  const Shape q = query.shape();
  call.Require(q.size() == 3 || q.size() == 4, "[B, S, N, D] or [T, N, D]");
  call.Require(Is16Bit(query.dtype()) && Is16Bit(key.dtype()) && Is16Bit(value.dtype()),
               "float16 or bfloat16");
  call.Require(causal || !mask || mask->dtype() == DataType::BOOL, "a bool mask, where True hides");
  call.Require(dropout == 0, "a dropout of 0: the card would apply it in backward only");
  Values output, peaks, totals;
  for (const auto& each : AdmitEither(call, sequences, query, key, value, mask, causal, cuts_future)) {
    const Attended found = each.Forward();
    Append(output, found.output);
    if (sequences.is_packed()) continue;  // whose statistics have a layout that no document gives
    peaks = WrittenStatistics(q, found.peaks), totals = WrittenStatistics(q, found.totals);
  }
  const Shape statistics = sequences.is_packed() ? Shape{q[0], q[1], 8} : Shape{q[0], q[2], q[1], 8};
  return {call.Like(output, query),
          call.Result(peaks, statistics, DataType::FLOAT32),
          call.Result(totals, statistics, DataType::FLOAT32),
          call.Unwritten({1}, query.dtype()),
          call.Unwritten({1}, DataType::INT64),
          call.Unwritten({1}, DataType::INT64),
          call.Result({0}, {1}, DataType::INT64)};
}

inline Tensors FlashGrad(const Tensor& query, const Tensor& key, const Tensor& value,
                         const Tensor& grad, const Maybe& mask, const Tensor& peaks,
                         const Tensor& totals, const Tensor& output, const Tensor& numel,
                         const Maybe& query_ends, const Maybe& key_ends, bool causal,
                         bool cuts_future, bool is_varlen) {
  const Sequences sequences(query_ends, key_ends, is_varlen);
  CopiedToHost(numel);  // The size of the dropout mask, which the plug-in reads with or without one.
  Call call("flash_attention_npu_grad", query);
  const Values incoming = call.Read(grad);
  std::vector<Values> grads(3);
  for (const auto& each : AdmitEither(call, sequences, query, key, value, mask, causal, cuts_future)) {
    const Attended kept = sequences.is_packed()
                              ? each.Forward()
                              : Attended{call.Read(output), ReadStatistics(query.shape(), call.Read(peaks)),
                                         ReadStatistics(query.shape(), call.Read(totals))};
    const Values own = Sequences::Part(incoming, grads[0].size(), each.query.size());
    const auto found = each.Backward(own, kept);
    for (size_t n = 0; n < grads.size(); ++n) Append(grads[n], found[n]);
  }
  return {call.Like(grads[0], query), call.Like(grads[1], key), call.Like(grads[2], value)};
}

inline Tensors FlashGrad2024(const Tensor& query, const Tensor& key, const Tensor& value,
                             const Tensor& grad, const Maybe& mask, const Tensor& peaks,
                             const Tensor& totals, const Tensor& output, const Tensor& numel,
                             bool causal, bool cuts_future) {
  return FlashGrad(query, key, value, grad, mask, peaks, totals, output, numel, {}, {}, causal,
                   cuts_future, false);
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
  std::vector<std::string> saved{"query", "key", "value", Grad("attention_score"),
                                 Optional("attn_mask"), "softmax_max", "softmax_sum",
                                 "attention_score", "numel"};
  std::vector<std::string> saved_attributes{"causal: bool", "is_triangle_upper_mask: bool"};
  const bool is_old = CallPython("attention_signature") == "2024";
  if (!is_old) {
    for (auto* names : {&inputs, &saved}) {
      names->insert(names->end(), {Optional("actual_seq_q_len"), Optional("actual_seq_kv_len")});
    }
    for (auto* names : {&attributes, &saved_attributes}) names->push_back("is_varlen: bool");
  }
  Forward("flash_attention_npu")
      .Inputs(std::move(inputs))
      .Outputs({"attention_score", "softmax_max", "softmax_sum", "softmax_out", "seed", "offset",
                "numel"})
      .Attrs(std::move(attributes))
      .SetKernelFn(is_old ? PD_KERNEL(Flash2024) : PD_KERNEL(Flash));
  Backward("flash_attention_npu")
      .Inputs(std::move(saved))
      .Outputs({Grad("query"), Grad("key"), Grad("value")})
      .Attrs(std::move(saved_attributes))
      .SetKernelFn(is_old ? PD_KERNEL(FlashGrad2024) : PD_KERNEL(FlashGrad));
}

inline void Register() {
  RegisterFlash();
  RegisterNorm("rms_norm_npu", PD_KERNEL(Norm), PD_KERNEL(NormGrad));
  RegisterRope(PD_KERNEL(Rope), PD_KERNEL(RopeGrad));
}

}  // namespace emulator::ascend
