// The collectives that a vendor's fused operator uses. It knows its group only by name.
#pragma once

#include <memory>

#include "transport.h"

namespace emulator {

std::shared_ptr<Communicator> FindGroup(const std::string& name);

C_Status AllReduce(void* input, void* output, size_t count, C_DataType type, C_CCLReduceOp op,
                   C_CCLComm handle, C_Stream stream);
C_Status ReduceScatter(void* input, void* output, size_t count, C_DataType type, C_CCLReduceOp op,
                       C_CCLComm handle, C_Stream stream);
C_Status AllGather(void* input, void* output, size_t count, C_DataType type, C_CCLComm handle,
                   C_Stream stream);

}  // namespace emulator
