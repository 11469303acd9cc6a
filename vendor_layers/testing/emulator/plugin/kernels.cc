// The device's kernels. Paddle runs any operator that is not here on the CPU, by copying.
//
// To add one, include its header and add a HOST line. The header supplies the signature, which
// differs between Paddle's releases.
#include <algorithm>
#include <cstring>
#include <iterator>
#include <utility>

#include "paddle/phi/core/custom_kernel.h"
#include "paddle/phi/core/kernel_context.h"
#include "paddle/phi/kernels/abs_grad_kernel.h"
#include "paddle/phi/kernels/abs_kernel.h"
#include "paddle/phi/kernels/activation_grad_kernel.h"
#include "paddle/phi/kernels/activation_kernel.h"
#include "paddle/phi/kernels/assign_kernel.h"
#include "paddle/phi/kernels/bernoulli_kernel.h"
#include "paddle/phi/kernels/bmm_grad_kernel.h"
#include "paddle/phi/kernels/bmm_kernel.h"
#include "paddle/phi/kernels/c_embedding_grad_kernel.h"
#include "paddle/phi/kernels/c_embedding_kernel.h"
#include "paddle/phi/kernels/cast_kernel.h"
#include "paddle/phi/kernels/clip_grad_kernel.h"
#include "paddle/phi/kernels/clip_kernel.h"
#include "paddle/phi/kernels/concat_grad_kernel.h"
#include "paddle/phi/kernels/concat_kernel.h"
#include "paddle/phi/kernels/contiguous_kernel.h"
#include "paddle/phi/kernels/cross_entropy_grad_kernel.h"
#include "paddle/phi/kernels/cross_entropy_kernel.h"
#include "paddle/phi/kernels/dropout_grad_kernel.h"
#include "paddle/phi/kernels/dropout_kernel.h"
#include "paddle/phi/kernels/elementwise_add_grad_kernel.h"
#include "paddle/phi/kernels/elementwise_add_kernel.h"
#include "paddle/phi/kernels/elementwise_divide_grad_kernel.h"
#include "paddle/phi/kernels/elementwise_divide_kernel.h"
#include "paddle/phi/kernels/elementwise_grad_kernel.h"
#include "paddle/phi/kernels/elementwise_kernel.h"
#include "paddle/phi/kernels/elementwise_multiply_grad_kernel.h"
#include "paddle/phi/kernels/elementwise_multiply_kernel.h"
#include "paddle/phi/kernels/elementwise_subtract_grad_kernel.h"
#include "paddle/phi/kernels/elementwise_subtract_kernel.h"
#include "paddle/phi/kernels/embedding_grad_kernel.h"
#include "paddle/phi/kernels/embedding_kernel.h"
#include "paddle/phi/kernels/expand_grad_kernel.h"
#include "paddle/phi/kernels/exponential_kernel.h"
#include "paddle/phi/kernels/fill_kernel.h"
#include "paddle/phi/kernels/full_kernel.h"
#include "paddle/phi/kernels/gather_grad_kernel.h"
#include "paddle/phi/kernels/gather_kernel.h"
#include "paddle/phi/kernels/gaussian_kernel.h"
#include "paddle/phi/kernels/gelu_grad_kernel.h"
#include "paddle/phi/kernels/gelu_kernel.h"
#include "paddle/phi/kernels/layer_norm_grad_kernel.h"
#include "paddle/phi/kernels/layer_norm_kernel.h"
#include "paddle/phi/kernels/log_softmax_grad_kernel.h"
#include "paddle/phi/kernels/log_softmax_kernel.h"
#include "paddle/phi/kernels/matmul_grad_kernel.h"
#include "paddle/phi/kernels/matmul_kernel.h"
#include "paddle/phi/kernels/multinomial_kernel.h"
#include "paddle/phi/kernels/randint_kernel.h"
#include "paddle/phi/kernels/randperm_kernel.h"
#include "paddle/phi/kernels/reduce_max_grad_kernel.h"
#include "paddle/phi/kernels/reduce_max_kernel.h"
#include "paddle/phi/kernels/reduce_mean_grad_kernel.h"
#include "paddle/phi/kernels/reduce_mean_kernel.h"
#include "paddle/phi/kernels/reduce_sum_grad_kernel.h"
#include "paddle/phi/kernels/reduce_sum_kernel.h"
#include "paddle/phi/kernels/scale_kernel.h"
#include "paddle/phi/kernels/softmax_grad_kernel.h"
#include "paddle/phi/kernels/softmax_kernel.h"
#include "paddle/phi/kernels/split_kernel.h"
#include "paddle/phi/kernels/stack_grad_kernel.h"
#include "paddle/phi/kernels/strided_copy_kernel.h"
#include "paddle/phi/kernels/swiglu_grad_kernel.h"
#include "paddle/phi/kernels/swiglu_kernel.h"
#include "paddle/phi/kernels/tile_grad_kernel.h"
#include "paddle/phi/kernels/tile_kernel.h"
#include "paddle/phi/kernels/tril_triu_grad_kernel.h"
#include "paddle/phi/kernels/tril_triu_kernel.h"
#include "paddle/phi/kernels/truncated_gaussian_random_kernel.h"
#include "paddle/phi/kernels/uniform_inplace_kernel.h"
#include "paddle/phi/kernels/uniform_kernel.h"
#include "paddle/phi/kernels/where_grad_kernel.h"
#include "paddle/phi/kernels/where_kernel.h"
#include "plugin.h"
#include "staging.h"

namespace emulator {
namespace {

using phi::Backend;
using phi::DeviceContext;

constexpr DataType kTypes[] = {
    DataType::BOOL,    DataType::UINT8,   DataType::INT8,      DataType::INT16,
    DataType::INT32,   DataType::INT64,   DataType::FLOAT16,   DataType::BFLOAT16,
    DataType::FLOAT32, DataType::FLOAT64, DataType::COMPLEX64, DataType::COMPLEX128};

// How a kernel treats 16-bit tensors.
enum Kind {
  kMoves,     // Widened only where the CPU has no 16-bit kernel.
  kComputes,  // Always widened: the CPU's own 16-bit kernels round at every step.
  kMixes,     // The same, and float32 tensors may accompany them.
};

const phi::Kernel* FindCpuKernel(const std::string& name, DataType type) {
  auto& kernels = phi::KernelFactory::Instance().kernels();
  const auto variants = kernels.find(name);
  if (variants == kernels.end()) return nullptr;
  const auto kernel = variants->second.find({Backend::CPU, phi::DataLayout::ALL_LAYOUT, type});
  return kernel == variants->second.end() ? nullptr : &kernel->second;
}

// Registers a kernel with the same arguments as `like`, but on the device.
void Register(Backend backend, const std::string& name, DataType type, const phi::Kernel& like,
              phi::KernelFn packed, void* plain) {
  phi::Kernel kernel(std::move(packed), plain);
  phi::KernelArgsDef& arguments = *kernel.mutable_args_def() = like.args_def();
  const auto adapt = [&](phi::TensorArgDef& tensor) {
    if (tensor.backend == Backend::CPU) tensor.backend = backend;
    if (Is16Bit(type) && tensor.dtype == DataType::FLOAT32) tensor.dtype = type;
  };
  for (auto& input : arguments.input_defs()) adapt(input);
  for (auto& output : arguments.output_defs()) adapt(output);
  phi::CustomKernelMap::Instance().RegisterCustomKernel(
      name, {backend, phi::DataLayout::ALL_LAYOUT, type}, kernel);
}

void Host(Backend backend, const char* name, Kind kind, DataType type, const Route** slot,
          void* entry) {
  const phi::Kernel* exact = FindCpuKernel(name, type);
  const bool widens = Is16Bit(type) && (kind != kMoves || !exact);
  const phi::Kernel* kernel = widens ? FindCpuKernel(name, DataType::FLOAT32) : exact;
  if (!kernel) return;
  // Never freed: Paddle may run kernels while the process exits.
  const Route* route = *slot = new Route{name, type, *kernel, widens, kind == kMixes};
  Register(backend, name, type, *kernel,
           [route](phi::KernelContext* call) { RunPacked(*route, call); }, entry);
}

// Paddle wants a bare function pointer, so each operator and type needs a function of its own.
template <int Operator, typename Signature>
struct Hosted;

template <int Operator, typename... Args>
struct Hosted<Operator, void(const DeviceContext&, Args...)> {
  static inline const Route* routes[std::size(kTypes)];

  template <size_t Type>
  static void Entry(const DeviceContext& device, Args... args) {
    Run<Args...>(*routes[Type], device, args...);
  }

  template <size_t... Types>
  static void Add(Backend backend, const char* name, Kind kind, std::index_sequence<Types...>) {
    (Host(backend, name, kind, kTypes[Types], &routes[Types],
          reinterpret_cast<void*>(&Entry<Types>)),
     ...);
  }
};

#define HOST_AS(name, function, kind)                                 \
  Hosted<__LINE__, std::remove_reference_t<decltype(function)>>::Add( \
      backend, name, kind, std::make_index_sequence<std::size(kTypes)>())
#define HOST(name, kernel, kind) HOST_AS(name, (phi::kernel<float, DeviceContext>), kind)

void AddDataMovement(Backend backend) {
  HOST("contiguous", ContiguousKernel, kMoves);
  HOST("strided_copy", StridedCopyKernel, kMoves);
  HOST("fill", FillKernel, kMoves);
  HOST("full", FullKernel, kMoves);
  HOST("full_like", FullLikeKernel, kMoves);
  HOST("cast", CastKernel, kMoves);
  HOST_AS("assign", phi::AssignKernel<DeviceContext>, kMoves);
  HOST("concat", ConcatKernel, kMoves);
  HOST("concat_grad", ConcatGradKernel, kMoves);
  HOST("where", WhereKernel, kMoves);
  HOST("where_grad", WhereGradKernel, kMoves);
  HOST("tril", TrilKernel, kMoves);
  HOST("tril_grad", TrilGradKernel, kMoves);
  HOST("triu", TriuKernel, kMoves);
  HOST("triu_grad", TriuGradKernel, kMoves);
  HOST("split", SplitKernel, kMoves);
  HOST("split_with_num", SplitWithNumKernel, kMoves);
  HOST("stack_grad", StackGradKernel, kMoves);
  HOST("embedding", EmbeddingKernel, kMoves);
  HOST("c_embedding", CEmbeddingKernel, kMoves);
  HOST("tile", TileKernel, kMoves);
  HOST("gather", GatherKernel, kMoves);
}

void AddRandomness(Backend backend) {
  HOST("uniform", UniformKernel, kComputes);
  HOST("uniform_inplace", UniformInplaceKernel, kComputes);
  HOST("gaussian", GaussianKernel, kComputes);
  HOST("gaussian_inplace", GaussianInplaceKernel, kComputes);
  HOST("truncated_gaussian_random", TruncatedGaussianRandomKernel, kComputes);
  HOST("randint", RandintKernel, kComputes);
  HOST("randperm", RandpermKernel, kComputes);
  HOST("bernoulli", BernoulliKernel, kComputes);
  HOST("multinomial", MultinomialKernel, kComputes);
  HOST("exponential", ExponentialKernel, kComputes);
  HOST("dropout", DropoutRawKernel, kComputes);
  HOST("dropout_grad", DropoutGradRawKernel, kComputes);
}

void AddArithmetic(Backend backend) {
  HOST("matmul", MatmulKernel, kComputes);
  HOST("matmul_grad", MatmulGradKernel, kComputes);
  HOST("bmm", BmmKernel, kComputes);
  HOST("bmm_grad", BmmGradKernel, kComputes);
  HOST("add", AddKernel, kComputes);
  HOST("add_grad", AddGradKernel, kComputes);
  HOST("subtract", SubtractKernel, kComputes);
  HOST("subtract_grad", SubtractGradKernel, kComputes);
  HOST("multiply", MultiplyKernel, kComputes);
  HOST("multiply_grad", MultiplyGradKernel, kComputes);
  HOST("divide", DivideKernel, kComputes);
  HOST("divide_grad", DivideGradKernel, kComputes);
  HOST("maximum", MaximumKernel, kComputes);
  HOST("maximum_grad", MaximumGradKernel, kComputes);
  HOST("minimum", MinimumKernel, kComputes);
  HOST("minimum_grad", MinimumGradKernel, kComputes);
  HOST("clip", ClipKernel, kComputes);
  HOST("clip_grad", ClipGradKernel, kComputes);
  HOST("sum", SumKernel, kComputes);
  HOST("sum_grad", ReduceSumGradKernel, kComputes);
  HOST("mean", MeanKernel, kComputes);
  HOST("mean_grad", ReduceMeanGradKernel, kComputes);
  HOST("max", MaxKernel, kComputes);
  HOST("max_grad", ReduceMaxGradKernel, kComputes);
  HOST("abs", AbsKernel, kComputes);
  HOST("abs_grad", AbsGradKernel, kComputes);
  HOST("exp", ExpKernel, kComputes);
  HOST("exp_grad", ExpGradKernel, kComputes);
  HOST("log", LogKernel, kComputes);
  HOST("log_grad", LogGradKernel, kComputes);
  HOST("sqrt", SqrtKernel, kComputes);
  HOST("sqrt_grad", SqrtGradKernel, kComputes);
  HOST("rsqrt", RsqrtKernel, kComputes);
  HOST("rsqrt_grad", RsqrtGradKernel, kComputes);
  HOST("square", SquareKernel, kComputes);
  HOST("square_grad", SquareGradKernel, kComputes);
  HOST("pow", PowKernel, kComputes);
  HOST("pow_grad", PowGradKernel, kComputes);
  HOST("sin", SinKernel, kComputes);
  HOST("sin_grad", SinGradKernel, kComputes);
  HOST("cos", CosKernel, kComputes);
  HOST("cos_grad", CosGradKernel, kComputes);
  HOST("relu", ReluKernel, kComputes);
  HOST("relu_grad", ReluGradKernel, kComputes);
  HOST("gelu", GeluKernel, kComputes);
  HOST("gelu_grad", GeluGradKernel, kComputes);
  HOST("silu", SiluKernel, kComputes);
  HOST("silu_grad", SiluGradKernel, kComputes);
  HOST("swiglu", SwiGLUKernel, kComputes);
  HOST("swiglu_grad", SwiGLUGradKernel, kComputes);
  HOST("sigmoid", SigmoidKernel, kComputes);
  HOST("sigmoid_grad", SigmoidGradKernel, kComputes);
  HOST("tanh", TanhKernel, kComputes);
  HOST("tanh_grad", TanhGradKernel, kComputes);
  HOST("softmax", SoftmaxKernel, kComputes);
  HOST("softmax_grad", SoftmaxGradKernel, kComputes);
  HOST("log_softmax", LogSoftmaxKernel, kComputes);
  HOST("log_softmax_grad", LogSoftmaxGradKernel, kComputes);
  HOST("cross_entropy_with_softmax", CrossEntropyWithSoftmaxKernel, kComputes);
  HOST("cross_entropy_with_softmax_grad", CrossEntropyWithSoftmaxGradKernel, kComputes);
  HOST("embedding_grad", EmbeddingGradKernel, kComputes);
  HOST("c_embedding_grad", CEmbeddingGradKernel, kComputes);
  HOST("expand_grad", ExpandGradKernel, kComputes);
  HOST("gather_grad", GatherGradKernel, kComputes);
  HOST("tile_grad", TileGradKernel, kComputes);
  HOST("scale", ScaleKernel, kMixes);
  HOST("layer_norm", LayerNormKernel, kMixes);
  HOST("layer_norm_grad", LayerNormGradKernel, kMixes);
}

// An index out of range gives a row of zeros, which ParallelCrossEntropy's backward relies on.
// The CPU's kernel refuses it.
template <typename Index>
void OneHot(const DeviceContext& device, const DenseTensor& indices, const phi::Scalar& classes,
            DenseTensor* output) {
  const auto depth = classes.to<int64_t>();
  auto shape = output->dims();
  shape[shape.size() - 1] = depth;
  output->Resize(shape);
  auto* rows = static_cast<float*>(device.Alloc(output, DataType::FLOAT32));
  std::fill_n(rows, output->numel(), 0.0f);
  for (int64_t row = 0; row < indices.numel(); ++row) {
    const Index index = indices.data<Index>()[row];
    if (0 <= index && index < depth) rows[row * depth + index] = 1;
  }
}

template <typename Index>
void AddOneHot(Backend backend, DataType type) {
  const auto packed = [](phi::KernelContext* call) {
    OneHot<Index>(call->GetDeviceContext<DeviceContext>(), call->InputAt<DenseTensor>(0),
                  call->AttrAt<phi::Scalar>(0), call->MutableOutputAt<DenseTensor>(0));
  };
  Register(backend, "one_hot", type, *FindCpuKernel("one_hot", type), packed,
           reinterpret_cast<void*>(&OneHot<Index>));
}

// Paddle ships c_identity for custom devices in every type but bfloat16.
void Identity(const DeviceContext& device, const DenseTensor& input, int, bool, bool,
              DenseTensor* output) {
  void* memory = device.Alloc(output, input.dtype());
  if (input.numel() > 0) {
    std::memmove(memory, input.data(), input.numel() * phi::SizeOf(input.dtype()));
  }
}

void AddIdentity(Backend backend) {
  const auto packed = [](phi::KernelContext* call) {
    Identity(call->GetDeviceContext<DeviceContext>(), call->InputAt<DenseTensor>(0), 0, true, true,
             call->MutableOutputAt<DenseTensor>(0));
  };
  Register(backend, "c_identity", DataType::BFLOAT16,
           *FindCpuKernel("c_identity", DataType::FLOAT32), packed,
           reinterpret_cast<void*>(&Identity));
}

}  // namespace

void RegisterKernels(const std::string& device_type) {
  const Backend backend = phi::TransToPhiBackend(phi::CustomPlace(device_type));
  AddDataMovement(backend);
  AddRandomness(backend);
  AddArithmetic(backend);
  AddOneHot<int32_t>(backend, DataType::INT32);
  AddOneHot<int64_t>(backend, DataType::INT64);
  AddIdentity(backend);
}

}  // namespace emulator
