#pragma once

#include "serve/catalogue.h"

namespace upslope::serve {

/// Completes openapi.json with these routes, and with the fields that the loaded model takes. A route that the file
/// does not describe throws an Error.
Json openapi_description(const std::vector<HttpServer::Route>& routes, const Catalogue& catalogue);

}  // namespace upslope::serve
