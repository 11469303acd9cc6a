// What the vendors' operators share.
#pragma once

#include <algorithm>
#include <cmath>

#include "../arithmetic.h"
#include "../python.h"
#include "../staging.h"
#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/backends/context_pool.h"

namespace emulator {

using paddle::Grad;
using paddle::Tensor;
using Maybe = paddle::optional<Tensor>;
using Shape = std::vector<int64_t>;
using Tensors = std::vector<Tensor>;

inline paddle::OpMetaInfoBuilder Forward(std::string name) {
  return paddle::OpMetaInfoBuilder(std::move(name), 0);
}

inline paddle::OpMetaInfoBuilder Backward(std::string name) {
  return paddle::OpMetaInfoBuilder(std::move(name), 1);
}

// Ascend and Cambricon declare these two operators alike.
inline void RegisterNorm(const char* name, paddle::KernelFunc norm, paddle::KernelFunc grad) {
  Forward(name)
      .Inputs({"x", "gamma"})
      .Outputs({"y", "rstd"})
      .Attrs({"epsilon: float"})
      .SetKernelFn(norm);
  Backward(name)
      .Inputs({Grad("y"), "x", "rstd", "gamma"})
      .Outputs({Grad("x"), Grad("gamma")})
      .SetKernelFn(grad);
}

inline void RegisterRope(paddle::KernelFunc rope, paddle::KernelFunc grad) {
  Forward("fused_rope").Inputs({"query", "cos", "sin"}).Outputs({"query_out"}).SetKernelFn(rope);
  Backward("fused_rope")
      .Inputs({"query", Grad("query_out"), "cos", "sin"})
      .Outputs({Grad("query")})
      .SetKernelFn(grad);
}

inline DenseTensor& Dense(const Tensor& tensor) {
  return *static_cast<DenseTensor*>(tensor.impl().get());
}

inline bool IsHalfOrFloat(const Tensor& x) {
  return x.dtype() == DataType::FLOAT16 || x.dtype() == DataType::FLOAT32;
}

inline bool EndsWith(const Shape& shape, const Shape& end) {
  return !end.empty() && end.size() <= shape.size() &&
         std::equal(end.rbegin(), end.rend(), shape.rbegin());
}

// The shape of a statistic of `x` over the axes of `weight`.
inline Shape Reduced(const Tensor& x, const Tensor& weight) {
  Shape shape = x.shape();
  std::fill_n(shape.rbegin(), std::min(shape.size(), weight.shape().size()), 1);
  return shape;
}

// One call of an operator, on the current stream.
class Call {
 public:
  Call(const std::string& name, const Tensor& first) : name_(name), place_(first.place()) {
    RequireOnDevice(first);
    GoOn();
    CallPython("note_call", {name});
  }

  // After a collective of its own, which is another step.
  void GoOn() {
    step_ = Launch(stream(), name_);
    AwaitTurn(step_);
  }

  C_Stream stream() const { return CurrentStream(place_.GetDeviceId()); }

  // For what the vendor's code checks, or what fails with an error on the card.
  void Require(bool holds, const std::string& rule) const {
    if (!holds) Reject(name_ + " needs " + rule + ".");
  }

  // For a limit that nothing checks: beyond it, the card's kernel writes no result.
  void Limit(bool holds, const std::string& rule) {
    if (!holds && is_within_limits_) CallPython("note_unwritten", {name_, rule});
    is_within_limits_ &= holds;
  }
  bool is_within_limits() const { return is_within_limits_; }

  DenseTensor ReadDense(const Tensor& tensor) const {
    RequireOnDevice(tensor);
    return Cast(OnHost(tensor, kRead), DataType::FLOAT32);
  }

  Values Read(const Tensor& tensor) const {
    if (tensor.numel() == 0) return {};
    const DenseTensor wide = ReadDense(tensor);
    return {wide.data<float>(), wide.data<float>() + wide.numel()};
  }

  Tensor Unwritten(const Shape& shape, DataType type) const {
    auto dense = std::make_shared<DenseTensor>();
    dense->Resize(common::make_ddim(shape));
    Poison(phi::DeviceContextPool::Instance().Get(place_)->Alloc(dense.get(), type),
           dense->numel() * phi::SizeOf(type));
    return Tensor(dense);
  }

  Tensor Write(const Values& values, const Tensor& output) const {
    if (values.empty()) return output;
    auto* data = const_cast<float*>(values.data());
    const DenseTensor wide(std::make_shared<phi::Allocation>(data, 4 * values.size(), phi::CPUPlace()),
                           {DataType::FLOAT32, output.dims()});
    std::memcpy(OnHost(output, kWrite).data(), Cast(wide, output.dtype()).data(), Bytes(output));
    return output;
  }

  Tensor Result(const Values& values, const Shape& shape, DataType type) const {
    return Write(values, Unwritten(shape, type));
  }
  Tensor Like(const Values& values, const Tensor& like) const {
    return Result(values, like.shape(), like.dtype());
  }

 private:
  static size_t Bytes(const Tensor& x) { return x.numel() * phi::SizeOf(x.dtype()); }

  void RequireOnDevice(const Tensor& tensor) const {
    Require(tensor.is_custom_device(), "its tensors on the " + DeviceType() + ". Move them there");
  }

  DenseTensor OnHost(const Tensor& tensor, Use use) const {
    void* data = Dense(tensor).data();
    Touch(step_, use, data, Bytes(tensor));
    return {std::make_shared<phi::Allocation>(data, Bytes(tensor), phi::CPUPlace()),
            phi::DenseTensorMeta(tensor.dtype(), tensor.dims())};
  }

  std::string name_;
  phi::Place place_;
  Step step_;
  bool is_within_limits_ = true;
};

inline Values Rotated(const Call& call, const Tensor& x, const Tensor& cos, const Tensor& sin,
                      bool backward) {
  return Rotate(call.Read(x), call.Read(cos), call.Read(sin), x.dims()[2], x.dims()[3], backward);
}

inline bool AreAttentionShapes(const Shape& query, const Shape& key, const Shape& value) {
  return query.size() == 4 && key.size() == 4 && key == value && query[0] == key[0] &&
         query[3] == key[3] && key[1] > 0 && key[2] > 0 && query[2] % key[2] == 0;
}

inline Attention AttentionOf(const Call& call, const Tensor& query, const Tensor& key,
                             const Tensor& value) {
  const auto size = [](const Tensor& x, int axis) { return static_cast<size_t>(x.dims()[axis]); };
  return {size(query, 0), size(query, 1),   size(key, 1),   size(query, 2), size(key, 2),
          size(query, 3), call.Read(query), call.Read(key), call.Read(value)};
}

}  // namespace emulator
