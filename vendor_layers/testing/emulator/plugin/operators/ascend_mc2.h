// Ascend's matmuls fused with a collective. None has a gradient.
#pragma once

#include <map>

#include "../collectives.h"
#include "ascend.h"

namespace emulator::ascend {

using WorldSizes = std::map<std::string, Shape>;  // By chip. One that CANN does not confirm is out.

class FusedCall : public Call {
 public:
  FusedCall(const std::string& name, const Tensor& x1, const Tensor& x2, const std::string& hcom,
            int64_t comm_turn, WorldSizes sizes)
      : Call(name, x1), group_(FindGroup(hcom)), type_(x1.dtype()) {
    static std::string& first_hcom = *new std::string;
    Require(x1.dims().size() == 2 && x2.dims().size() == 2 && x1.dims()[1] == x2.dims()[0],
            "2-D x1 [m, k] and x2 [k, n]");
    Limit(Is16Bit(type_) && x2.dtype() == type_, "x1 and x2 both in float16 or both in bfloat16");
    Limit(comm_turn == 0, "a comm_turn of 0");
    Limit(group_ != nullptr, "an hcom from group.process_group.get_comm_name(device_id)");
    const Shape& allowed = sizes[Chip()];
    Limit(std::count(allowed.begin(), allowed.end(), ranks()),
          "another number of ranks, or another chip, than " + std::to_string(ranks()) + " of " + Chip());
    if (is_within_limits() && first_hcom.empty()) first_hcom = hcom;
    Limit(Chip() != "a2" || hcom == first_hcom, "all MC2 operators on one communicator, on an A2");
  }

  int64_t ranks() const { return group_ ? group_->size() : 0; }
  C_CCLComm handle() const { return reinterpret_cast<C_CCLComm>(group_.get()); }
  C_DataType type() const { return type_ == DataType::FLOAT16 ? FLOAT16 : BFLOAT16; }

  void LimitScattered(const Tensor& x1, const Maybe& bias, int64_t world_size, bool takes_bias) {
    Limit(256 <= x1.dims()[1] && x1.dims()[1] < 65535, "256 <= k < 65535");
    Limit(world_size == ranks(), "the world_size of hcom");
    const Values values = bias && !takes_bias ? Read(*bias) : Values();
    Limit(std::count(values.begin(), values.end(), 0.0f) == values.size(), "no bias but zeros");
  }

  void LimitBias(const Maybe& bias, const Tensor& x2) {
    Limit(!bias || (bias->dtype() == type_ && bias->shape() == Shape{x2.dims()[1]}),
          "a bias of [n] in the type of x1");
  }

  Tensor Product(const Tensor& x1, const Tensor& x2, const Maybe& bias) const {
    const DenseTensor wide = Multiply(ReadDense(x1), ReadDense(x2), false, false);
    Values product(wide.data<float>(), wide.data<float>() + wide.numel());
    const Values addend = bias ? Read(*bias) : Values{0};
    for (size_t i = 0; i < product.size(); ++i) product[i] += addend[i % addend.size()];
    return Result(product, {x1.dims()[0], x2.dims()[1]}, type_);
  }

 private:
  std::shared_ptr<Communicator> group_;
  DataType type_;
};

inline Tensors GatherMatmul(const Tensor& x1, const Tensor& x2, const Maybe& bias, std::string hcom,
                            int64_t world_size, int64_t gather_index, bool gather_output,
                            int64_t comm_turn) {
  FusedCall call("fused_allgather_mm", x1, x2, hcom, comm_turn,
                 {{"a2", {2, 4, 8}}, {"a3", {2, 4, 8, 16, 32}}});
  call.LimitScattered(x1, bias, world_size, /*takes_bias=*/false);
  call.Limit(gather_index == 0, "a gather_index of 0");
  const Tensor gathered = call.Unwritten({x1.dims()[0] * world_size, x1.dims()[1]}, x1.dtype());
  const Tensor second = gather_output ? gathered : call.Unwritten({1}, x1.dtype());
  if (!call.is_within_limits()) {
    return {call.Unwritten({gathered.dims()[0], x2.dims()[1]}, x1.dtype()), second};
  }
  AllGather(Dense(x1).data(), Dense(gathered).data(), x1.numel(), call.type(), call.handle(),
            call.stream());
  call.GoOn();
  return {call.Product(gathered, x2, {}), second};
}

inline Tensors MatmulScatter(const Tensor& x1, const Tensor& x2, const Maybe& bias,
                             std::string hcom, int64_t world_size, std::string reduce_op,
                             int64_t comm_turn) {
  FusedCall call("fused_mm_reduce_scatter", x1, x2, hcom, comm_turn,
                 {{"a2", {2, 4, 8}}, {"a3", {2, 4, 8}}, {"950", {2, 4, 8}}});
  call.Require(world_size == 2 || world_size == 4 || world_size == 8, "2, 4 or 8 ranks");
  call.Require(x1.dims()[0] % world_size == 0, "a world_size that divides the rows of x1");
  call.LimitScattered(x1, bias, world_size, /*takes_bias=*/Chip() == "950");
  call.LimitBias(bias, x2);
  call.Limit(reduce_op == "sum", "the reduce_op \"sum\"");
  const Tensor result = call.Unwritten({x1.dims()[0] / world_size, x2.dims()[1]}, x1.dtype());
  if (call.is_within_limits()) {
    ReduceScatter(Dense(call.Product(x1, x2, bias)).data(), Dense(result).data(), result.numel(),
                  call.type(), SUM, call.handle(), call.stream());
  }
  return {result};
}

// A bias counts once for each rank.
inline Tensors MatmulReduce(const Tensor& x1, const Tensor& x2, const Maybe& bias, std::string hcom,
                            std::string reduce_op, int64_t comm_turn) {
  FusedCall call("fused_mm_allreduce", x1, x2, hcom, comm_turn,
                 {{"a2", {1, 2, 4, 8}}, {"950", {1, 2, 4, 8, 16, 32, 64}}});
  call.LimitBias(bias, x2);
  call.Limit(reduce_op == "sum", "the reduce_op \"sum\"");
  const Tensor result = call.Unwritten({x1.dims()[0], x2.dims()[1]}, x1.dtype());
  if (call.is_within_limits()) {
    AllReduce(Dense(call.Product(x1, x2, bias)).data(), Dense(result).data(), result.numel(),
              call.type(), SUM, call.handle(), call.stream());
  }
  return {result};
}

inline void RegisterMc2() {
  const std::string bias = paddle::Optional("bias");
  Forward("fused_allgather_mm")
      .Inputs({"x1", "x2", bias})
      .Outputs({"out_gather_mm", "out_gather"})
      .Attrs({"hcom: std::string", "world_size: int64_t", "gather_index: int64_t",
              "gather_output: bool", "comm_turn: int64_t"})
      .SetKernelFn(PD_KERNEL(GatherMatmul));
  Forward("fused_mm_reduce_scatter")
      .Inputs({"x1", "x2", bias})
      .Outputs({"result"})
      .Attrs({"hcom: std::string", "world_size: int64_t", "reduce_op: std::string",
              "comm_turn: int64_t"})
      .SetKernelFn(PD_KERNEL(MatmulScatter));
  Forward("fused_mm_allreduce")
      .Inputs({"x1", "x2", bias})
      .Outputs({"result"})
      .Attrs({"hcom: std::string", "reduce_op: std::string", "comm_turn: int64_t"})
      .SetKernelFn(PD_KERNEL(MatmulReduce));
}

}  // namespace emulator::ascend
