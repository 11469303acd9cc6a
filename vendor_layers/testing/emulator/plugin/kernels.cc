// Which kernels the device has: those of its vendor's table, each run by Paddle's CPU kernel.
//
// For the rest Paddle falls back to the CPU by itself, as it would on the card, and the device
// reports it. A generic device has no table to keep to, and takes those kernels on as well.
#include <algorithm>
#include <map>
#include <sstream>

#include "hosting.h"
#include "paddle/phi/core/custom_kernel.h"
#include "python.h"
#include "redirect.h"

namespace paddle_flags {
extern bool FLAGS_enable_api_kernel_fallback;
}

namespace emulator {
namespace {

using Key = std::pair<std::string, DataType>;
using phi::Backend;

constexpr const char* kSelection =
    "_ZNK3phi13KernelFactory24SelectKernelOrThrowErrorERKNSt7__cxx1112basic_stringIcSt11char_"
    "traitsIcESaIcEEERKNS_9KernelKeyEb";

// These only move values, so they are widened only where the CPU has no 16-bit kernel. All others
// always are: the CPU's own 16-bit kernels round at every step.
constexpr const char* kMovers[] = {
    "assign",    "cast",  "coalesce_tensor", "concat",         "contiguous",   "embedding",
    "fill",      "full",  "full_like",       "set_value",      "set_value_with_tensor",
    "slice",     "split", "split_with_num",  "strided_copy",   "transpose"};
constexpr const char* kOfOneType[] = {
    "add",    "bmm",     "concat",  "conv2d",   "divide",   "fused_gemm_epilogue", "matmul",
    "maximum", "minimum", "multiply", "subtract", "swiglu", "where"};
// These are about places, so a CPU kernel cannot stand in. Paddle's fallback serves.
constexpr const char* kUnhosted[] = {"as_strided", "memcpy",   "memcpy_d2h", "memcpy_d2h_multi_io",
                                     "memcpy_h2d", "share_buffer", "share_data"};
// Paddle calls these with the device's context, whichever kernel it is given.
constexpr const char* kForViews[] = {"contiguous", "fill", "strided_copy"};
constexpr std::pair<const char*, size_t> kMasterWeights[] = {
    {"adam", 8}, {"adamw", 8}, {"momentum", 4}, {"sgd", 3}};

struct State {
  Backend backend;
  bool is_generic;
  std::map<Key, std::string> table;  // Each "runs", "throws", or is registered but "unlisted".
  std::mutex mutex;
  std::map<Key, std::optional<phi::Kernel>> hosted_late;
};
State& state = *new State;

template <size_t Count>
bool IsAmong(const char* const (&names)[Count], const std::string& name) {
  return std::find(names, names + Count, name) != names + Count;
}

std::optional<phi::Kernel> HostedKernel(const std::string& name, DataType type,
                                        uint64_t factors = 0) {
  const auto find = [&](DataType of) {
    const phi::Kernel* own = FindOwnKernel(name, of);
    return own ? own : FindCpuKernel(name, of);
  };
  const bool widens = Is16Bit(type) && !(IsAmong(kMovers, name) && find(type));
  const phi::Kernel* kernel = find(widens ? DataType::FLOAT32 : type);
  if (!kernel || IsAmong(kUnhosted, name)) return std::nullopt;
  Route route{name, type, *kernel, widens, IsAmong(kOfOneType, name)};
  route.factors = factors;
  // master_grad adds 16 bits to 32, and Paddle gives bfloat16 logits a float32 loss.
  if (type == DataType::FLOAT32 && (name == "add" || name == "cross_entropy_with_softmax_grad")) {
    route.widens = true;
    route.needs_one_type = false;
  }
  for (const auto& [optimizer, input] : kMasterWeights) {
    if (name == optimizer) route.master_weight = input;
  }
  return Host(route, state.backend);
}

std::optional<phi::Kernel> HostedInPython(const std::string& name, DataType type,
                                          const std::string& signature) {
  auto kernel = Host({name, type, PythonKernel(name, type, signature), false, false}, state.backend);
  for (size_t input = 0; input < signature.size(); ++input) {
    if (signature[input] == 'H') kernel->InputAt(input).SetBackend(Backend::CPU);
  }
  return kernel;
}

const std::optional<phi::Kernel>& HostedLate(const Key& key) {
  const std::lock_guard lock(state.mutex);
  if (!state.hosted_late.count(key)) state.hosted_late[key] = HostedKernel(key.first, key.second);
  return state.hosted_late[key];
}

phi::KernelResult OnTheCpu(const phi::KernelFactory* factory, const Key& key) {
  const phi::KernelKey wanted(Backend::CPU, phi::DataLayout::ALL_LAYOUT, key.second);
  return {factory->SelectKernelOrThrowError(key.first, wanted, false).kernel, true, false};
}

// Paddle's choice of a kernel, which every operator of a dynamic graph passes through.
phi::KernelResult Select(const phi::KernelFactory* factory, const std::string& name,
                         const phi::KernelKey& wanted, bool may_be_strided) {
  const auto select = [&] { return factory->SelectKernelOrThrowError(name, wanted, may_be_strided); };
  if (wanted.backend() != state.backend || !paddle_flags::FLAGS_enable_api_kernel_fallback) {
    return select();
  }
  const Key key{name, wanted.dtype()};
  const auto entry = state.table.find(key);
  const std::string status = entry == state.table.end() ? "absent" : entry->second;
  const auto report = [&](const char* outcome) {
    if (state.is_generic || status == "runs") return;
    CallPython("note_no_kernel", {name, phi::DataTypeToString(wanted.dtype()), outcome});
  };
  std::optional<phi::KernelResult> chosen;
  try {
    chosen.emplace(status == "unlisted" ? OnTheCpu(factory, key) : select());
  } catch (const std::exception&) {
    // The card would stop here. Going on lets one run list everything that the model lacks.
    if (!HostedLate(key)) throw;
    report("raises");
    return {*HostedLate(key), false, false};
  }
  if (status == "throws" && !chosen->is_stride_kernel) report("throws");
  if (!chosen->has_fallback_cpu) return *chosen;
  if (status != "throws") report("cpu");
  const bool stays = (state.is_generic || IsAmong(kForViews, name)) && HostedLate(key);
  return stays ? phi::KernelResult{*HostedLate(key), false, false} : *chosen;
}

}  // namespace

void RegisterKernels() {
  state.backend = phi::TransToPhiBackend(phi::CustomPlace(DeviceType()));
  state.is_generic = CallPython("vendor").empty();
  std::istringstream table(CallPython("kernel_table"));
  std::string name, dtype, status, signature;
  for (uint64_t on_host, factors; table >> name >> dtype >> status >> on_host >> factors >> signature;) {
    const DataType type = phi::StringToDataType(dtype);
    state.table[{name, type}] = status;
    auto kernel = signature == "-" ? HostedKernel(name, type, factors)
                                   : HostedInPython(name, type, signature);
    if (!kernel) continue;
    for (size_t input = 0; input < kernel->args_def().input_defs().size(); ++input) {
      if (on_host >> input & 1) kernel->InputAt(input).SetBackend(Backend::ALL_BACKEND);
    }
    phi::CustomKernelMap::Instance().RegisterCustomKernel(
        name, {state.backend, phi::DataLayout::ALL_LAYOUT, type}, *kernel);
  }
  Redirect(kSelection, reinterpret_cast<void*>(&Select));
}

}  // namespace emulator
