// How much of each device's memory is in use, and the size of the card.
//
// Only tensors count. Kernels and collectives take their working space from the host.
#pragma once

#include <cstddef>

namespace emulator {

// Throws Paddle's out-of-memory error if the card has no room. Paddle then frees what it was
// holding back for other streams, and asks again.
void Claim(int device, size_t bytes);
void Release(int device, size_t bytes);

// Without a card's size, those of the host.
void MeasureCard(int device, size_t* total, size_t* available);

}  // namespace emulator
