#include <algorithm>
#include <cstring>
#include <map>

#include "hosting.h"
#include "paddle/phi/backends/cpu/cpu_context.h"
#include "paddle/phi/core/kernel_registry.h"

namespace emulator {
namespace {

using phi::CPUContext;
using Optional = paddle::optional<DenseTensor>;

// An index out of range gives a row of zeros, which ParallelCrossEntropy's backward relies on.
template <typename Index>
void OneHot(const CPUContext& context, const DenseTensor& indices, const phi::Scalar& classes,
            DenseTensor* output) {
  const auto depth = classes.to<int64_t>();
  auto shape = output->dims();
  shape[shape.size() - 1] = depth;
  output->Resize(shape);
  auto* rows = static_cast<float*>(context.Alloc(output, DataType::FLOAT32));
  std::fill_n(rows, output->numel(), 0.0f);
  for (int64_t row = 0; row < indices.numel(); ++row) {
    const Index index = indices.data<Index>()[row];
    if (0 <= index && index < depth) rows[row * depth + index] = 1;
  }
}

void Identity(const CPUContext&, const DenseTensor& input, int, bool, bool, DenseTensor* output) {
  *output = input;
}

void AddN(const CPUContext& context, const std::vector<const DenseTensor*>& terms,
          DenseTensor* output) {
  using Signature = void (*)(const CPUContext&, const std::vector<const phi::TensorBase*>&,
                             DenseTensor*);
  FindCpuKernel("add_n", output->dtype())
      ->GetVariadicKernelFn<Signature>()(context, {terms.begin(), terms.end()}, output);
}

DenseTensor Rows(DenseTensor x) {
  const int64_t width = x.dims()[x.dims().size() - 1];
  return x.Resize({x.numel() / width, width});
}

DenseTensor ColumnSums(const CPUContext& context, const DenseTensor& rows) {
  DenseTensor ones;
  ones.Resize({1, rows.dims()[0]});
  std::fill_n(context.Alloc<float>(&ones), ones.numel(), 1.0f);
  return Multiply(ones, rows, false, false);
}

// `addend` is repeated to fill the output, whose shape Paddle has inferred.
void Store(DenseTensor value, const DenseTensor* addend, DenseTensor* output) {
  if (!output) return;
  for (int64_t i = 0; addend && i < value.numel(); ++i) {
    value.data<float>()[i] += addend->data<float>()[i % addend->numel()];
  }
  *output = value.Resize(output->dims());
}

void RequireNoActivation(const std::string& activation) {
  if (activation != "none") Fail("fused_gemm_epilogue is emulated without an activation only.");
}

void MatmulBias(const CPUContext&, const DenseTensor& x, const DenseTensor& y,
                const DenseTensor& bias, bool transpose_x, bool transpose_y,
                const std::string& activation, DenseTensor* output, DenseTensor*) {
  RequireNoActivation(activation);
  Store(Multiply(Rows(x), y, transpose_x, transpose_y), &bias, output);
}

void MatmulBiasGrad(const CPUContext& context, const DenseTensor& input, const DenseTensor& y,
                    const Optional&, const DenseTensor& output_grad, bool transpose_x,
                    bool transpose_y, const std::string& activation, DenseTensor* x_grad,
                    DenseTensor* y_grad, DenseTensor* bias_grad) {
  RequireNoActivation(activation);
  const DenseTensor x = Rows(input), grad = Rows(output_grad);
  Store(transpose_x ? Multiply(y, grad, transpose_y, true) : Multiply(grad, y, false, !transpose_y),
        nullptr, x_grad);
  Store(transpose_y ? Multiply(grad, x, true, transpose_x) : Multiply(x, grad, !transpose_x, false),
        nullptr, y_grad);
  Store(ColumnSums(context, grad), nullptr, bias_grad);
}

void AddParameterGrads(const CPUContext& context, const DenseTensor& x, const DenseTensor& grad,
                       const Optional& weight_total, const Optional& bias_total, bool,
                       bool has_bias, DenseTensor* weight_grad, DenseTensor* bias_grad) {
  Store(Multiply(Rows(x), Rows(grad), true, false), weight_total.get_ptr(), weight_grad);
  if (weight_total && weight_grad) {  // As in Ascend's kernel, the result is the total itself.
    DenseTensor total = *weight_total;
    std::copy_n(weight_grad->data<float>(), total.numel(), total.data<float>());
    *weight_grad = total;
  }
  if (has_bias) Store(ColumnSums(context, Rows(grad)), bias_total.get_ptr(), bias_grad);
}

using Table = std::map<std::pair<std::string, DataType>, phi::Kernel>;

template <auto Function>
void Add(Table& table, const char* name, std::initializer_list<DataType> types) {
  using Adapter = phi::KernelImpl<decltype(Function), Function>;
  for (DataType type : types) {
    phi::Kernel kernel(Adapter::Compute, reinterpret_cast<void*>(Function));
    phi::KernelArgsParseFunctor<decltype(Function)>::Parse(
        {phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, type}, kernel.mutable_args_def());
    table[{name, type}] = kernel;
  }
}

}  // namespace

const phi::Kernel* FindOwnKernel(const std::string& name, DataType type) {
  static const Table& table = *[] {
    constexpr DataType kFloat = DataType::FLOAT32;
    auto* own = new Table;
    Add<&OneHot<int32_t>>(*own, "one_hot", {DataType::INT32});
    Add<&OneHot<int64_t>>(*own, "one_hot", {DataType::INT64});
    Add<&Identity>(*own, "c_identity", {kFloat, DataType::FLOAT64, DataType::INT32, DataType::INT64});
    Add<&AddN>(*own, "add_n", {kFloat, DataType::FLOAT64});
    Add<&MatmulBias>(*own, "fused_gemm_epilogue", {kFloat});
    Add<&MatmulBiasGrad>(*own, "fused_gemm_epilogue_grad", {kFloat});
    Add<&AddParameterGrads>(*own, "fused_linear_param_grad_add", {kFloat});
    return own;
  }();
  const auto found = table.find({name, type});
  return found == table.end() ? nullptr : &found->second;
}

}  // namespace emulator
