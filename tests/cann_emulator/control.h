#pragma once

#include <cstdint>

/// A count since aclInit, or -1 for an unknown name: "mallocs", "synchronous_copies", "waits", "launches" (operators),
/// "uploaded_bytes", "captures", or "live_descriptors" (tensors, scalars, arrays and unused executors). The real
/// libraries have no such function.
extern "C" int64_t cann_emulator_count(const char* what);

/// Returns the name and totals of one kind of kernel that a card would have run since aclInit, or null past the last
/// kind.
extern "C" const char* cann_emulator_kernel(int64_t index, int64_t* launches, int64_t* bytes);
