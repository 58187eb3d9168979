#pragma once

#include "serve/catalogue.h"

namespace upslope::serve {

/// Returns the JSON Schema of each setting and shortcut that has an effect on the loaded model, by its field's name.
/// Each has the heading that --help lists it under as `x-group`.
Json option_schemas(const Catalogue& catalogue);

Json input_schema(const InputSpec& input);

}  // namespace upslope::serve
