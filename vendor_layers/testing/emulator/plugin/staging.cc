#include "staging.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/backends/cpu/cpu_context.h"
#include "paddle/phi/backends/custom/custom_context.h"
#include "python.h"

namespace emulator {
namespace {

const phi::DeviceContext& CpuContext() {
  return *phi::DeviceContextPool::Instance().Get(phi::CPUPlace());
}

// A CPU context that draws from the device's generator: the one that paddle.get_rng_state,
// recompute and fleet's tracker save and restore.
const phi::DeviceContext& HostContext(const phi::DeviceContext& device) {
  thread_local phi::CPUContext* const context = [] {
    const phi::DeviceContext& cpu = CpuContext();
    auto* created = new phi::CPUContext(phi::CPUPlace());
    created->SetAllocator(&cpu.GetAllocator());
    created->SetHostAllocator(&cpu.GetHostAllocator());
    created->SetZeroAllocator(&cpu.GetZeroAllocator());
    created->SetHostZeroAllocator(&cpu.GetHostZeroAllocator());
    created->SetHostGenerator(cpu.GetHostGenerator());
    return created;
  }();
  // A process group's own context has no generator, so ask the device's main one.
  const auto* main = phi::DeviceContextPool::Instance().Get(device.GetPlace());
  context->SetGenerator(main->GetGenerator());
  return *context;
}

C_Stream StreamOf(const phi::DeviceContext& device) {
  return static_cast<C_Stream>(static_cast<const phi::CustomContext&>(device).stream());
}

bool HasMemory(const DenseTensor& tensor) { return tensor.Holder() && tensor.Holder()->ptr(); }

// From a view's first element to its last.
void TouchTensor(const Step& step, Use use, const DenseTensor& tensor) {
  if (!HasMemory(tensor) || tensor.numel() <= 0 || tensor.dtype() == DataType::UNDEFINED) return;
  int64_t before = 0, after = 0;
  if (tensor.strides().size() != tensor.dims().size()) after = tensor.numel() - 1;
  for (int axis = 0; axis < tensor.dims().size() && axis < tensor.strides().size(); ++axis) {
    const int64_t reach = (tensor.dims()[axis] - 1) * tensor.strides()[axis];
    (reach < 0 ? before : after) += std::abs(reach);
  }
  const size_t size = phi::SizeOf(tensor.dtype());
  const char* first = static_cast<const char*>(tensor.Holder()->ptr()) + tensor.meta().offset;
  Touch(step, use, first - before * size, (before + after + 1) * size);
}

}  // namespace

const phi::Kernel* FindCpuKernel(const std::string& name, DataType type) {
  auto& kernels = phi::KernelFactory::Instance().kernels();
  const auto variants = kernels.find(name);
  if (variants == kernels.end()) return nullptr;
  const auto kernel = variants->second.find({phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, type});
  return kernel == variants->second.end() ? nullptr : &kernel->second;
}

DenseTensor Cast(const DenseTensor& tensor, DataType type) {
  using Signature = void (*)(const phi::DeviceContext&, const DenseTensor&, DataType, DenseTensor*);
  DenseTensor result(std::shared_ptr<phi::Allocation>(), {type, tensor.dims()});
  FindCpuKernel("cast", tensor.dtype())->GetVariadicKernelFn<Signature>()(CpuContext(), tensor,
                                                                           type, &result);
  return result;
}

DenseTensor Multiply(const DenseTensor& a, const DenseTensor& b, bool transpose_a,
                     bool transpose_b) {
  using Signature = void (*)(const phi::DeviceContext&, const DenseTensor&, const DenseTensor&,
                             bool, bool, DenseTensor*);
  const phi::DDim shape{a.dims()[transpose_a], b.dims()[!transpose_b]};
  DenseTensor result(std::shared_ptr<phi::Allocation>(), {a.dtype(), shape});
  FindCpuKernel("matmul", a.dtype())->GetVariadicKernelFn<Signature>()(
      CpuContext(), a, b, transpose_a, transpose_b, &result);
  return result;
}

Staging::Staging(const Route& route, const phi::DeviceContext& device)
    : route_(route),
      device_(device),
      context_(HostContext(device)),
      step_(Launch(StreamOf(device), route.name)) {
  AwaitTurn(step_);
}

const DenseTensor* Staging::StageInput(const DenseTensor* input) {
  const bool is_factor = inputs_ < 64 && route_.factors >> inputs_ & 1;
  const bool is_master_weight = inputs_++ == route_.master_weight;
  if (!input) return nullptr;
  const bool is_float = Is16Bit(input->dtype()) || input->dtype() == DataType::FLOAT32;
  // Widening would hide a mismatch that a real kernel refuses.
  if (route_.widens && route_.needs_one_type && is_float && input->dtype() != route_.type) {
    Fail(route_.name + " got both " + phi::DataTypeToString(route_.type) + " and " +
         phi::DataTypeToString(input->dtype()) + " tensors. Cast them to one type.");
  }
  if (route_.name != "full_like") TouchTensor(step_, kRead, *input);
  const DenseTensor& host = TwinOf(*input, /*is_input=*/true).host;
  // The CPU's optimizers update their first input into their first output. Make both the master.
  if (is_master_weight && route_.widens) master_weight_ = twins_.front().host = host;
  return is_factor && input->dtype() == DataType::FLOAT32 ? Rounded(host) : &host;
}

const DenseTensor* Staging::Rounded(const DenseTensor& factor) {
  if (factor.numel() <= 0) return &factor;
  DenseTensor copy(Memory(), {factor.dtype(), factor.dims()});
  void* data = std::memcpy(context_.Alloc<float>(&copy), factor.data(), 4 * factor.numel());
  CallPython("round_factor",
             {std::to_string(reinterpret_cast<uintptr_t>(data)), std::to_string(factor.numel())});
  return &twins_.emplace_back(Twin{nullptr, copy}).host;
}

DenseTensor* Staging::StageOutput(DenseTensor* output) {
  if (!output) return nullptr;
  Twin& twin = TwinOf(*output, /*is_input=*/false);
  if (master_weight_) twin.host = *std::exchange(master_weight_, std::nullopt);
  twin.output = output;
  return &twin.host;
}

DataType Staging::StageType(DataType type) const {
  return route_.widens && Is16Bit(type) ? DataType::FLOAT32 : type;
}

Staging::Twin& Staging::TwinOf(const DenseTensor& tensor, bool is_input) {
  for (Twin& twin : twins_) {
    if (twin.original == &tensor) return twin;
  }
  const DataType type = StageType(tensor.dtype());
  const bool has_memory = HasMemory(tensor);
  DenseTensor host(has_memory ? HostView(tensor.Holder()) : nullptr, tensor.meta());
  if (type != tensor.dtype()) {
    host = is_input && has_memory ? Cast(host, type) : DenseTensor(Memory(), {type, tensor.dims()});
  }
  if (is_input && !has_memory && type != DataType::UNDEFINED && tensor.numel() >= 0) {
    // Paddle frees an input whose values a gradient does not need, more eagerly on an NPU than
    // the CPU's kernels expect.
    context_.Alloc(&host, type);
  }
  return twins_.emplace_back(Twin{&tensor, host});
}

Staging::Memory Staging::HostView(const Memory& memory) {
  for (const auto& [device, host] : views_) {
    if (device == memory) return host;
  }
  auto host = std::make_shared<phi::Allocation>(memory->ptr(), memory->size(), phi::CPUPlace());
  views_.emplace_back(memory, host);
  return host;
}

void Staging::Commit() {
  for (Twin& twin : twins_) {
    if (!twin.output || !twin.host.Holder()) continue;
    Commit(twin);
    TouchTensor(step_, kWrite, *twin.output);
  }
}

void Staging::Commit(Twin& twin) {
  DenseTensor* output = twin.output;
  const bool narrows = route_.widens && Is16Bit(output->dtype());
  const DenseTensor result = narrows ? Cast(twin.host, output->dtype()) : twin.host;
  const Memory& memory = result.Holder();
  const auto is_same = [&](const auto& view) { return view.second == memory; };
  const bool is_total = route_.name == "fused_linear_param_grad_add" &&
                        std::any_of(views_.begin(), views_.end(), is_same);
  if (output->Holder() && memory == HostView(output->Holder())) {
    output->set_meta(result.meta());  // The kernel wrote in place.
  } else if (is_total || route_.name == "coalesce_tensor") {  // An input, or parts of a new block.
    if (std::none_of(views_.begin(), views_.end(), is_same)) {
      DenseTensor block(Memory(), {DataType::UINT8, {static_cast<int64_t>(memory->size())}});
      std::memcpy(device_.Alloc(&block, DataType::UINT8), memory->ptr(), memory->size());
      views_.emplace_back(block.Holder(), memory);
    }
    *output = DenseTensor(std::find_if(views_.begin(), views_.end(), is_same)->first, result.meta());
  } else {
    output->Resize(result.dims());
    void* data = device_.Alloc(output, result.dtype());
    if (result.numel() > 0) {
      std::memmove(data, result.data(), result.numel() * phi::SizeOf(result.dtype()));
    }
  }
}

}  // namespace emulator
