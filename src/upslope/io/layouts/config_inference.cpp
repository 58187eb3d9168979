#include "upslope/io/layouts/config_inference.h"

#include <algorithm>
#include <cmath>

#include "upslope/core/error.h"

namespace upslope {

ConfigInference::ConfigInference(Config given, const ComponentWeights& weights, std::string file, Names stored)
    : given_(std::move(given)),
      weights_(&weights),
      names_(names_in(weights)),
      stored_(std::move(stored)),
      file_(std::move(file)),
      json_(given_.json()) {}

const Shape& ConfigInference::shape(const std::string& weight, int min_rank) const {
  const auto found = weights_->find(weight);
  require_input(found != weights_->end(), "{} lacks {}, or its like in that layout. Use a file of the whole part",
                file_, weight);
  const Shape& stored = found->second.base.shape;
  require_input(stored.rank() >= min_rank && stored.count() > 0, "{}: {} cannot be {}. Check that it is the right file",
                file_, weight, stored);
  return stored;
}

int64_t ConfigInference::head_dim(int64_t width, std::initializer_list<int64_t> candidates) const {
  const auto* found = std::ranges::find_if(candidates, [&](int64_t head) { return head > 0 && width % head == 0; });
  require_input(found != candidates.end(),
                "{} is {} wide, which does not tell how many heads it has. Give a part's flag a folder that holds "
                "it and its config.json, or give it to that flag with a --model folder that has the config",
                file_, width);
  return *found;
}

void ConfigInference::set_default(const char* key, const Json& value) {
  if (!given_.has(key)) set(key, value);
}

void ConfigInference::set_heads(int64_t width, std::initializer_list<int64_t> candidates) {
  const int64_t head = head_dim(width, candidates);
  set("attention_head_dim", head);
  set("num_attention_heads", width / head);
}

void ConfigInference::set_heads_of(const std::string& attention) {
  const int64_t head = out_features(attention + ".norm_q");
  if (head != given_.size("attention_head_dim", 128)) erase("axes_dims_rope");
  set_heads(out_features(attention + ".to_q"), {head});
}

int64_t square_side(int64_t area) { return std::llround(std::sqrt(static_cast<double>(area))); }

}  // namespace upslope
