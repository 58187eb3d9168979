#pragma once

#include "serve/http.h"
#include "upslope/models/model.h"

namespace upslope::serve {

/// Returns a file of the folder `page`. An unknown name throws a Refusal.
HttpReply page_file(const std::string& name);

/// Returns what a form must know of a model, beyond its inputs and its options.
Json form_hints(const Model& model);

}  // namespace upslope::serve
