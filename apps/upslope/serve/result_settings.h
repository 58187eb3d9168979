#pragma once

#include "serve/catalogue.h"

namespace upslope::serve {

/// Reads the record in the result that is uploaded as `file`. Returns it as `settings`, with the `request` that would
/// repeat it on this model, and the fields that it is `missing` because they were files. No file that the record names
/// is looked for. Any fault throws a Refusal.
Json settings_in_upload(const HttpRequest& request, const Catalogue& catalogue);

}  // namespace upslope::serve
