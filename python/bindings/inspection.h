#pragma once

#include <functional>

namespace upslope::python {

/// Does `work` under the inspection that Python has opened, if there is one.
void run_inspected(const std::function<void()>& work);

}  // namespace upslope::python
