#pragma once

// CANN's libraries, opened at run time.

#include <string_view>

#include "ascend/cann.h"
#include "upslope/core/diagnostics.h"
#include "upslope/core/error.h"

namespace upslope::ascend {

/// Null where no library has it. Throws, with the remedy, where CANN cannot be opened at all.
void* find_symbol(const char* name);

/// Throws, with the remedy, where no library has it.
void* need_symbol(const char* name);

template <class Signature>
Signature* need(Function<Signature> function) {
  return reinterpret_cast<Signature*>(need_symbol(function.name));
}

/// Throws with CANN's own text, and the remedy where one is known.
void check(Status status, std::string_view function);

template <class Signature, class... Arguments>
void call(Function<Signature> function, Arguments... arguments) {
  check(need(function)(arguments...), function.name);
}

/// None on a card.
std::optional<KernelCounts> emulated_kernels();

/// Reads, and so clears, this thread's last error.
std::string recent_error();

}  // namespace upslope::ascend
