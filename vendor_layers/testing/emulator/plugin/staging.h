// Runs one of Paddle's CPU kernels on tensors of the emulated device.
//
// Paddle's own fallback to the CPU is not enough: it has no 16-bit arithmetic, draws from the
// CPU's random generator, cannot make views contiguous, and moves a tensor that it should
// update in place.
#pragma once

#include <list>
#include <memory>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/device_context.h"
#include "paddle/phi/core/kernel_factory.h"
#include "paddle/utils/optional.h"

namespace emulator {

using phi::DataType;
using phi::DenseTensor;

inline bool Is16Bit(DataType type) {
  return type == DataType::FLOAT16 || type == DataType::BFLOAT16;
}

// The CPU kernel behind one device kernel.
struct Route {
  std::string name;
  DataType type;
  phi::Kernel cpu_kernel;
  bool widens;  // 16-bit tensors are computed in float32 and rounded once, as accelerators do.
  bool takes_mixed_types;
};

// The CPU twins of one call's arguments. They share the device's memory unless they are widened.
class Staging {
 public:
  Staging(const Route& route, const phi::DeviceContext& device);

  const phi::DeviceContext& context() const { return context_; }

  const DenseTensor& Stage(const DenseTensor& input);
  paddle::optional<DenseTensor> Stage(const paddle::optional<DenseTensor>& input);
  std::vector<const DenseTensor*> Stage(const std::vector<const DenseTensor*>& inputs);
  DenseTensor* Stage(DenseTensor* output);
  std::vector<DenseTensor*> Stage(const std::vector<DenseTensor*>& outputs);
  DataType Stage(DataType type) const;
  template <typename Attribute>
  const Attribute& Stage(const Attribute& attribute) const {
    return attribute;
  }

  // Hands the results to the device's tensors.
  void Commit();

 private:
  struct Twin {
    const DenseTensor* original;
    DenseTensor host;
    DenseTensor* output = nullptr;
  };
  using Memory = std::shared_ptr<phi::Allocation>;

  Twin& TwinOf(const DenseTensor& tensor, bool is_input);
  Memory HostView(const Memory& memory);
  DenseTensor Cast(const DenseTensor& tensor, DataType type) const;

  const Route& route_;
  const phi::DeviceContext& device_;
  const phi::DeviceContext& context_;
  std::list<Twin> twins_;
  std::vector<std::pair<Memory, Memory>> views_;  // The device's, then the host's.
};

// Paddle calls a kernel in two ways: with plain arguments in dynamic graphs...
template <typename... Args>
void Run(const Route& route, const phi::DeviceContext& device, Args... args) {
  Staging staging(route, device);
  // Braces evaluate left to right, so an input is staged before the output that aliases it.
  std::tuple<decltype(staging.Stage(args))...> staged{staging.Stage(args)...};
  const auto kernel =
      route.cpu_kernel.GetVariadicKernelFn<void (*)(const phi::DeviceContext&, Args...)>();
  std::apply([&](auto&... values) { kernel(staging.context(), values...); }, staged);
  staging.Commit();
}

// ...and with a KernelContext in static graphs and legacy operators.
void RunPacked(const Route& route, phi::KernelContext* call);

}  // namespace emulator
