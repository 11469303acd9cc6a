// Which kernels the device has: those of Ascend's table, each run by Paddle's CPU kernel.
//
// For the rest Paddle falls back to the CPU by itself, as it would on the card, and the NPU reports
// it. Another type of device has no table to keep to, and takes those kernels on as well.
#include <algorithm>
#include <map>
#include <set>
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
constexpr std::pair<const char*, size_t> kMasterWeights[] = {
    {"adam", 8}, {"adamw", 8}, {"momentum", 4}, {"sgd", 3}};

struct State {
  Backend backend;
  std::set<Key> table;
  std::mutex mutex;
  std::map<Key, std::optional<phi::Kernel>> hosted_late;
};
State& state = *new State;

template <size_t Count>
bool IsAmong(const char* const (&names)[Count], const std::string& name) {
  return std::find(names, names + Count, name) != names + Count;
}

std::optional<phi::Kernel> HostedKernel(const std::string& name, DataType type) {
  const auto find = [&](DataType of) {
    const phi::Kernel* own = FindOwnKernel(name, of);
    return own ? own : FindCpuKernel(name, of);
  };
  const bool widens = Is16Bit(type) && !(IsAmong(kMovers, name) && find(type));
  const phi::Kernel* kernel = find(widens ? DataType::FLOAT32 : type);
  if (!kernel || IsAmong(kUnhosted, name)) return std::nullopt;
  Route route{name, type, *kernel, widens, IsAmong(kOfOneType, name)};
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

const std::optional<phi::Kernel>& HostedLate(const Key& key) {
  const std::lock_guard lock(state.mutex);
  if (!state.hosted_late.count(key)) state.hosted_late[key] = HostedKernel(key.first, key.second);
  return state.hosted_late[key];
}

// Paddle's choice of a kernel, which every operator of a dynamic graph passes through.
phi::KernelResult Select(const phi::KernelFactory* factory, const std::string& name,
                         const phi::KernelKey& wanted, bool may_be_strided) {
  const auto select = [&] { return factory->SelectKernelOrThrowError(name, wanted, may_be_strided); };
  if (wanted.backend() != state.backend || !paddle_flags::FLAGS_enable_api_kernel_fallback) {
    return select();
  }
  const Key key{name, wanted.dtype()};
  const bool reports = DeviceType() == "npu";
  const auto report = [&](const char* outcome) {
    if (!reports || state.table.count(key)) return;
    CallPython("note_no_kernel", {name, phi::DataTypeToString(wanted.dtype()), outcome});
  };
  std::optional<phi::KernelResult> chosen;
  try {
    chosen.emplace(select());
  } catch (const std::exception&) {
    // The card would stop here. Going on lets one run list everything that the model lacks.
    if (!HostedLate(key)) throw;
    report("raises");
    return {*HostedLate(key), false, false};
  }
  if (!chosen->has_fallback_cpu) return *chosen;
  if (!reports && HostedLate(key)) return {*HostedLate(key), false, false};
  report("cpu");
  return *chosen;
}

}  // namespace

void RegisterKernels() {
  state.backend = phi::TransToPhiBackend(phi::CustomPlace(DeviceType()));
  std::istringstream table(CallPython("kernel_table"));
  for (std::string line, name, dtype; std::getline(table, line);) {
    std::istringstream words(line);
    words >> name >> dtype;
    const DataType type = phi::StringToDataType(dtype);
    state.table.emplace(name, type);
    auto kernel = HostedKernel(name, type);
    if (!kernel) continue;
    for (size_t input; words >> input && input < kernel->args_def().input_defs().size();) {
      kernel->InputAt(input).SetBackend(Backend::ALL_BACKEND);
    }
    phi::CustomKernelMap::Instance().RegisterCustomKernel(
        name, {state.backend, phi::DataLayout::ALL_LAYOUT, type}, *kernel);
  }
  Redirect(kSelection, reinterpret_cast<void*>(&Select));
}

}  // namespace emulator
