// In dynamic graphs Paddle calls a kernel through a bare pointer, with the kernel's own arguments.
// On x86-64 and AArch64 Linux these travel as up to eight reals in their own registers, and
// otherwise as a run of words: pointers, references, integers and enums. So one function type can
// take any of them and pass them on, and the kernel's registered definition says what each word is.
#include "hosting.h"

#include <array>
#include <cstdarg>
#include <cstring>
#include <utility>

#include "paddle/phi/core/kernel_context.h"
#include "paddle/utils/optional.h"

#if !defined(__x86_64__) && !defined(__aarch64__)
#error "The emulator knows the calling conventions of x86-64 and AArch64 only."
#endif

namespace emulator {
namespace {

using Word = void*;
using Inputs = std::vector<const DenseTensor*>;
using Outputs = std::vector<DenseTensor*>;
using phi::AttributeType;
using phi::DeviceContext;

constexpr size_t kMostRoutes = 3072, kMostWords = 32, kMostReals = 8;
using Words = std::array<Word, kMostWords>;

const Route* routes[kMostRoutes];
size_t route_count = 0;

template <typename T>
bool Is(const phi::TensorArgDef& tensor) {
  return tensor.type_index == typeid(T);
}

bool IsReal(const phi::AttributeArgDef& attribute) {
  return attribute.type_index == AttributeType::FLOAT32 ||
         attribute.type_index == AttributeType::FLOAT64;
}

bool CanHost(const phi::Kernel& kernel) {
  const phi::KernelArgsDef& definition = kernel.args_def();
  size_t words = definition.input_defs().size() + definition.output_defs().size(), reals = 0;
  for (const auto& input : definition.input_defs()) {
    if (!Is<DenseTensor>(input) && !Is<paddle::optional<DenseTensor>>(input) && !Is<Inputs>(input) &&
        !Is<paddle::optional<Inputs>>(input)) {
      return false;
    }
  }
  for (const auto& attribute : definition.attribute_defs()) {
    if (attribute.type_index == AttributeType::PLACE) return false;  // two words, by value
    ++(IsReal(attribute) ? reals : words);
  }
  for (const auto& output : definition.output_defs()) {
    if (!Is<DenseTensor*>(output) && !Is<Outputs>(output)) return false;
  }
  return words <= kMostWords && reals <= kMostReals;
}

// Indexing by tensors is told the indexed axes' strides, its fourth list, and an offset in bytes.
// Both double when its tensors are widened. Call it on each attribute of one call, in order.
class ByteCounts {
 public:
  explicit ByteCounts(const Route& route)
      : applies_(route.widens && route.name.rfind("index_elementwise_", 0) == 0) {}

  int64_t Staged(int64_t offset) const { return applies_ ? 2 * offset : offset; }

  std::vector<int64_t> Staged(std::vector<int64_t> list) {
    if (++lists_ == 4) {
      for (int64_t& stride : list) stride = Staged(stride);
    }
    return list;
  }

 private:
  bool applies_;
  int lists_ = 0;
};

// The staged form of each word of one call.
class Arguments {
 public:
  Arguments(const Route& route, Staging& staging) : staging_(staging), bytes_(route) {}

  Word Input(const phi::TensorArgDef& kind, Word word) {
    if (Is<DenseTensor>(kind)) {
      return const_cast<DenseTensor*>(staging_.StageInput(static_cast<DenseTensor*>(word)));
    }
    if (Is<Inputs>(kind)) return Keep(Staged(*static_cast<Inputs*>(word)));
    if (Is<paddle::optional<Inputs>>(kind)) {
      const auto& inputs = *static_cast<paddle::optional<Inputs>*>(word);
      return inputs ? Keep(paddle::optional<Inputs>(Staged(*inputs))) : word;
    }
    const auto& input = *static_cast<paddle::optional<DenseTensor>*>(word);
    const DenseTensor* staged = staging_.StageInput(input.get_ptr());
    return staged ? Keep(paddle::optional<DenseTensor>(*staged)) : word;
  }

  Word Attribute(const phi::AttributeArgDef& kind, Word word) {
    if (kind.type_index == AttributeType::INT64) {
      return reinterpret_cast<Word>(bytes_.Staged(reinterpret_cast<int64_t>(word)));
    }
    if (kind.type_index == AttributeType::INT64S) {
      return Keep(bytes_.Staged(*static_cast<std::vector<int64_t>*>(word)));
    }
    if (kind.type_index != AttributeType::DATA_TYPE) return word;
    const auto type = static_cast<DataType>(reinterpret_cast<uintptr_t>(word) & 0xFF);
    return reinterpret_cast<Word>(static_cast<uintptr_t>(staging_.StageType(type)));
  }

  Word Output(const phi::TensorArgDef& kind, Word word) {
    if (Is<DenseTensor*>(kind)) return staging_.StageOutput(static_cast<DenseTensor*>(word));
    Outputs outputs = *static_cast<Outputs*>(word);
    for (DenseTensor*& output : outputs) output = staging_.StageOutput(output);
    return Keep(std::move(outputs));
  }

 private:
  Inputs Staged(Inputs inputs) {
    for (const DenseTensor*& input : inputs) input = staging_.StageInput(input);
    return inputs;
  }

  template <typename T>
  Word Keep(T value) {
    return kept_.emplace_back(std::make_shared<T>(std::move(value))).get();
  }

  Staging& staging_;
  ByteCounts bytes_;
  std::vector<std::shared_ptr<void>> kept_;
};

template <size_t... R, size_t... W>
void Forward(const phi::Kernel& kernel, const DeviceContext& context, const double* reals,
             const Words& words, std::index_sequence<R...>, std::index_sequence<W...>) {
  using Signature =
      void (*)(const DeviceContext&, decltype(R, double())..., decltype(W, Word())...);
  kernel.GetVariadicKernelFn<Signature>()(context, reals[R]..., words[W]...);
}

template <typename T>
T LowBytes(const void* argument) {
  T value;
  std::memcpy(&value, argument, sizeof value);
  return value;
}

// For a kernel that has no bare pointer. Its tensors are single, and its attributes of these kinds.
void ForwardPacked(const phi::Kernel& kernel, const DeviceContext& context, const double* reals,
                   const Word* words) {
  phi::KernelContext call(const_cast<DeviceContext*>(&context));
  for (const auto& kind : kernel.args_def().input_defs()) {
    const Word word = *words++;
    call.EmplaceBackInput(Is<DenseTensor>(kind)
                              ? static_cast<DenseTensor*>(word)
                              : static_cast<paddle::optional<DenseTensor>*>(word)->get_ptr());
  }
  for (const auto& kind : kernel.args_def().attribute_defs()) {
    switch (kind.type_index) {
      case AttributeType::FLOAT32: call.EmplaceBackAttr(LowBytes<float>(reals++)); break;
      case AttributeType::BOOL: call.EmplaceBackAttr(LowBytes<bool>(words++)); break;
      case AttributeType::INT32: call.EmplaceBackAttr(LowBytes<int>(words++)); break;
      case AttributeType::INT64: call.EmplaceBackAttr(LowBytes<int64_t>(words++)); break;
      case AttributeType::STRING: call.EmplaceBackAttr(*static_cast<std::string*>(*words++)); break;
      default: call.EmplaceBackAttr(*static_cast<phi::Scalar*>(*words++));
    }
  }
  for (size_t i = 0; i < kernel.args_def().output_defs().size(); ++i) {
    call.EmplaceBackOutput(static_cast<DenseTensor*>(*words++));
  }
  kernel(&call);
}

void RunPlain(const Route& route, const DeviceContext& device, const double* reals, va_list rest) {
  Staging staging(route, device);
  Arguments arguments(route, staging);
  Words words{};
  auto next = words.begin();
  const phi::KernelArgsDef& definition = route.cpu_kernel.args_def();
  for (const auto& kind : definition.input_defs()) {
    *next++ = arguments.Input(kind, va_arg(rest, Word));
  }
  for (const auto& kind : definition.attribute_defs()) {
    if (!IsReal(kind)) *next++ = arguments.Attribute(kind, va_arg(rest, Word));
  }
  for (const auto& kind : definition.output_defs()) {
    *next++ = arguments.Output(kind, va_arg(rest, Word));
  }
  if (route.cpu_kernel.GetVariadicKernelFn<void*>()) {
    Forward(route.cpu_kernel, staging.context(), reals, words,
            std::make_index_sequence<kMostReals>(), std::make_index_sequence<kMostWords>());
  } else {
    ForwardPacked(route.cpu_kernel, staging.context(), reals, words.data());
  }
  staging.Commit();
}

// A bare pointer carries no state, so each route has a function of its own.
template <size_t Index>
void Entry(const DeviceContext* device, double r0, double r1, double r2, double r3, double r4,
           double r5, double r6, double r7, ...) {
  const double reals[] = {r0, r1, r2, r3, r4, r5, r6, r7};
  va_list rest;
  va_start(rest, r7);
  RunPlain(*routes[Index], *device, reals, rest);
  va_end(rest);
}

template <size_t... Indices>
void* EntryAt(size_t index, std::index_sequence<Indices...>) {
  static constexpr decltype(&Entry<0>) entries[] = {&Entry<Indices>...};
  return reinterpret_cast<void*>(entries[index]);
}

// Static graphs and legacy operators pass a KernelContext instead.
void RunPacked(const Route& route, phi::KernelContext* call) {
  Staging staging(route, call->GetDeviceContext<DeviceContext>());
  phi::KernelContext staged(const_cast<DeviceContext*>(&staging.context()));
  for (size_t i = 0; i < call->InputsSize(); ++i) {
    const auto* input = static_cast<const DenseTensor*>(call->MutableInputAt(i));
    staged.EmplaceBackInputWithoutSetRange(staging.StageInput(input));
  }
  for (size_t i = 0; i < call->OutputsSize(); ++i) {
    staged.EmplaceBackOutputWithoutSetRange(
        staging.StageOutput(call->MutableOutputAt<DenseTensor>(i)));
  }
  const phi::KernelArgsDef& definition = route.cpu_kernel.args_def();
  for (size_t i = 0; i < definition.input_defs().size(); ++i) {
    staged.AssignInputRange(std::pair(call->InputRangeAt(i)), i);
  }
  for (size_t i = 0; i < definition.output_defs().size(); ++i) {
    staged.AssignOutputRange(std::pair(call->OutputRangeAt(i)), i);
  }
  ByteCounts bytes(route);
  for (size_t i = 0; i < call->AttrsSize(); ++i) {
    phi::Attribute value = call->AttrAt(i);
    if (auto* type = paddle::get_if<DataType>(&value)) *type = staging.StageType(*type);
    if (auto* offset = paddle::get_if<int64_t>(&value)) *offset = bytes.Staged(*offset);
    if (auto* list = paddle::get_if<std::vector<int64_t>>(&value)) *list = bytes.Staged(*list);
    staged.EmplaceBackAttr(value);
  }
  route.cpu_kernel(&staged);
  staging.Commit();
}

}  // namespace

std::optional<phi::Kernel> Host(const Route& wanted, phi::Backend backend) {
  if (!CanHost(wanted.cpu_kernel)) return std::nullopt;
  if (route_count == kMostRoutes) Fail("it has no room for more kernels. Raise kMostRoutes.");
  const Route* route = routes[route_count] = new Route(wanted);
  phi::Kernel kernel([route](phi::KernelContext* call) { RunPacked(*route, call); },
                     EntryAt(route_count++, std::make_index_sequence<kMostRoutes>()));
  phi::KernelArgsDef& definition = *kernel.mutable_args_def() = route->cpu_kernel.args_def();
  const auto adapt = [&](phi::TensorArgDef& tensor) {
    if (tensor.backend == phi::Backend::CPU) tensor.backend = backend;
    if (route->widens && tensor.dtype == DataType::FLOAT32) tensor.dtype = route->type;
  };
  for (auto& input : definition.input_defs()) adapt(input);
  for (auto& output : definition.output_defs()) adapt(output);
  return kernel;
}

}  // namespace emulator
