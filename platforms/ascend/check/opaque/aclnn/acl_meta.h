#pragma once

// What an operator's header needs, where aclnn's own headers are not at hand.

#include "acl/acl.h"

// NOLINTBEGIN(readability-identifier-naming)
struct aclTensor;
struct aclOpExecutor;
using aclnnStatus = int32_t;
// NOLINTEND(readability-identifier-naming)
