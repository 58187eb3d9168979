#pragma once

#include "serve/order.h"
#include "upslope/models/model.h"

namespace upslope::serve {

/// Returns the file in a data URL in base64. Any other URL throws a Refusal that blames `field`, and is never fetched.
std::string file_in_data_url(const std::string& field, std::string_view url);

/// Throws an OptionError if the model does not take an upload, or if one cannot be read or is too large.
Inputs decode_uploads(const Uploads& uploads, const Model& model);

/// Rewrites an order from OpenAI's conventions for an edit to those of `generate`: its mask, its strength and its size.
/// The stored job is then like any other.
void translate_edit(Order& order, const Model& model, Listener& listener);

/// Makes an order's width and height exact, on a model that would otherwise scale them to its max_area.
void keep_size(Order& order, const Model& model);

}  // namespace upslope::serve
