// Runs one of Paddle's CPU kernels on tensors of the emulated device.
//
// Paddle's own fallback to the CPU is not enough: it has no 16-bit arithmetic, draws from the
// CPU's random generator, cannot make views contiguous, and moves a tensor that it should
// update in place.
#pragma once

#include <list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "memory.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/device_context.h"
#include "paddle/phi/core/kernel_factory.h"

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
  bool needs_one_type;
  std::optional<size_t> master_weight;  // Which input of an optimizer holds it.
  uint64_t factors = 0;  // A bit for each float32 input that the device rounds before a product.
};

// The CPU twins of one call's arguments. They share the device's memory unless they are widened.
class Staging {
 public:
  Staging(const Route& route, const phi::DeviceContext& device);

  const phi::DeviceContext& context() const { return context_; }

  // Inputs come first, in order. Null stays null.
  const DenseTensor* StageInput(const DenseTensor* input);
  DenseTensor* StageOutput(DenseTensor* output);
  DataType StageType(DataType type) const;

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
  const DenseTensor* Rounded(const DenseTensor& factor);
  Memory HostView(const Memory& memory);
  void Commit(Twin& twin);

  const Route& route_;
  const phi::DeviceContext& device_;
  const phi::DeviceContext& context_;
  const Step step_;
  size_t inputs_ = 0;
  std::optional<DenseTensor> master_weight_;
  std::list<Twin> twins_;
  std::vector<std::pair<Memory, Memory>> views_;  // The device's, then the host's.
};

const phi::Kernel* FindCpuKernel(const std::string& name, DataType type);

// On the host, into new memory.
DenseTensor Cast(const DenseTensor& tensor, DataType type);
DenseTensor Multiply(const DenseTensor& a, const DenseTensor& b, bool transpose_a, bool transpose_b);

}  // namespace emulator
