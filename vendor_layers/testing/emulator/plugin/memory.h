// Device memory, and the check that finds a missing wait: two steps may use the same bytes only if
// both read them, or if one is known to come after the other.
#pragma once

#include <memory>

#include "streams.h"

namespace emulator {

enum Use { kRead, kWrite };

// Fails if a wait is missing. The bytes stay allocated for as long as the result is kept.
std::shared_ptr<const void> Touch(const Step& step, Use use, const void* data, size_t bytes);

// Fills memory that nothing has written with bytes that are NaN in every floating type.
void Poison(void* data, size_t bytes);

}  // namespace emulator
