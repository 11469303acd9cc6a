// Kernels whose body is a Python function: the vendor's fused ones, which the CPU build lacks.
#include <iomanip>
#include <sstream>

#include "collectives.h"
#include "hosting.h"
#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/core/distributed/xccl_comm_context.h"
#include "paddle/phi/core/kernel_context.h"
#include "paddle/utils/optional.h"
#include "python.h"

namespace emulator {
namespace {

using phi::AttributeType;

// As JSON: an address, a dtype and a shape.
std::string Describe(const DenseTensor& tensor, const void* address) {
  std::ostringstream text;
  text << "[" << reinterpret_cast<uintptr_t>(address) << ",\""
       << phi::DataTypeToString(tensor.dtype()) << "\",[";
  for (int axis = 0; axis < tensor.dims().size(); ++axis) {
    text << (axis ? "," : "") << tensor.dims()[axis];
  }
  return text.str() + "]]";
}

std::string Describe(const phi::Attribute& attribute) {
  std::ostringstream text;
  text << std::setprecision(9);
  if (const auto* real = paddle::get_if<float>(&attribute)) text << *real;
  if (const auto* flag = paddle::get_if<bool>(&attribute)) text << *flag;
  if (const auto* whole = paddle::get_if<int>(&attribute)) text << *whole;
  if (const auto* whole = paddle::get_if<int64_t>(&attribute)) text << *whole;
  if (const auto* name = paddle::get_if<std::string>(&attribute)) text << *name;
  if (const auto* scalar = paddle::get_if<phi::Scalar>(&attribute)) text << scalar->to<int64_t>();
  return text.str();
}

void Run(const std::string& name, phi::KernelContext* call) {
  std::vector<std::string> arguments{name};
  for (size_t i = 0; i < call->InputsSize(); ++i) {
    const auto* input = static_cast<const DenseTensor*>(call->MutableInputAt(i));
    const bool has_values = input && input->numel() > 0;
    arguments.push_back(input ? Describe(*input, has_values ? input->data() : nullptr) : "null");
  }
  for (size_t i = 0; i < call->AttrsSize(); ++i) arguments.push_back(Describe(call->AttrAt(i)));
  for (size_t i = 0; i < call->OutputsSize(); ++i) {
    const auto* output = call->MutableOutputAt<DenseTensor>(i);
    arguments.push_back(output ? Describe(*output, output) : "null");
  }
  CallPython("run_kernel", arguments);
}

}  // namespace

phi::Kernel PythonKernel(const std::string& name, DataType type, const std::string& signature) {
  phi::Kernel kernel([name](phi::KernelContext* call) { Run(name, call); }, nullptr);
  phi::KernelArgsDef& definition = *kernel.mutable_args_def();
  constexpr auto kCpu = phi::Backend::CPU;
  constexpr auto kAny = phi::DataLayout::ALL_LAYOUT;
  for (const char kind : signature) {
    switch (kind) {
      case 'T':
      case 'H': definition.AppendInput(kCpu, kAny, type, typeid(DenseTensor)); break;
      case 't': definition.AppendInput(kCpu, kAny, type, typeid(paddle::optional<DenseTensor>)); break;
      case 'f': definition.AppendAttribute(AttributeType::FLOAT32); break;
      case 'b': definition.AppendAttribute(AttributeType::BOOL); break;
      case 'i': definition.AppendAttribute(AttributeType::INT32); break;
      case 'l': definition.AppendAttribute(AttributeType::INT64); break;
      case 's': definition.AppendAttribute(AttributeType::STRING); break;
      case 'c': definition.AppendAttribute(AttributeType::SCALAR); break;
      case 'O': definition.AppendOutput(kCpu, kAny, type, typeid(DenseTensor*)); break;
      default: Fail("the signature of " + name + " has the unknown letter " + kind + ".");
    }
  }
  return kernel;
}

// For `python_kernels.py`. No exception may pass through ctypes.

extern "C" void* emulator_allocate(DenseTensor* output, const char* dtype, const int64_t* shape,
                                   int axes) {
  *output = DenseTensor(std::shared_ptr<phi::Allocation>(),
                        {phi::StringToDataType(dtype), phi::DDim(shape, axes)});
  return phi::DeviceContextPool::Instance().Get(phi::CPUPlace())->Alloc(output, output->dtype());
}

// Over the group that Paddle has chosen for the running kernel. Returns why it failed, if it did.
extern "C" const char* emulator_all_reduce(int device, float* data, size_t count, bool is_max) {
  thread_local std::string failure;
  try {
    const auto* context = phi::DeviceContextPool::Instance().Get(phi::CustomPlace(DeviceType(), device));
    const auto* group = static_cast<phi::distributed::XCCLCommContext*>(context->GetCommContext());
    if (!group) return "a group with a communicator";
    AllReduce(data, data, count, C_DataType::FLOAT32, is_max ? MAX : SUM,
              reinterpret_cast<C_CCLComm>(group->GetXcclComm()), CurrentStream(device));
    return nullptr;
  } catch (const std::exception& error) {
    return (failure = error.what()).c_str();
  }
}

}  // namespace emulator
