#include "upslope/layers/layer.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <functional>

#include "upslope/core/copy.h"
#include "upslope/io/config.h"
#include "upslope/layers/options.h"
#include "upslope/ops/checks.h"
#include "upslope/ops/masked_attention.h"

namespace upslope::layers {
namespace {

struct Results {
  Tensor output;
  Tensor bias{};
  Tensor normed{};
};

/// What a kind of layer makes of its arguments.
struct Body {
  std::function<void(const Extents&, std::vector<Input>&)> list_inputs;
  std::function<Results(const Given&)> run;
  int64_t ranks = 1;
  bool returns_bias = false;
  bool returns_normed = false;
};

auto input_ending_in(const Shape& last) {
  return [last](const Extents& extents, std::vector<Input>& inputs) {
    inputs.push_back({"input", shape_in(Format::bshd, extents.batch, extents.tokens, last)});
  };
}

/// Whether the norm's output is wanted with the rows of all ranks.
bool returns_gathered(Arguments& arguments) {
  return arguments.flag("return_layernorm_output_gathered") && arguments.parallel().by_sequence;
}

template <bool HasNorm>
Body linear_body(const Site& site, Arguments& arguments) {
  const std::array shardings{Sharding::column, Sharding::row, Sharding::none};
  const ProjectionOptions options{.in = arguments.size("in_features"),
                                  .slices = arguments.slices(arguments.size("out_features")),
                                  .has_bias = arguments.flag("bias", true),
                                  .adds_bias = !arguments.flag("return_bias"),
                                  .sharding = shardings[arguments.choice("parallel_mode", {"column", "row"}, 2)],
                                  .parallel = arguments.parallel()};
  require_input(!HasNorm || options.sharding != Sharding::row || options.parallel.ranks == 1,
                "parallel_mode row is not served, since a rank would have only a part of each row to normalise");
  const Norm norm(site, "layer_norm_", {options.in}, HasNorm ? arguments.norm("eps") : NormOptions());
  const Projection projection(site, options);
  const bool gathers = HasNorm && returns_gathered(arguments);
  const bool returns_bias = !options.adds_bias;
  return {.list_inputs = input_ending_in({projection.in()}),
          .run = [=](const Given& given) -> Results {
            const Tensor normed = norm(given.rows("input", projection.in()), given);
            const Tensor entered = projection.entered(normed, given);
            return {projection(entered, given), returns_bias ? projection.bias(given) : Tensor(),
                    gathers ? entered : normed};
          },
          .ranks = options.parallel.ranks,
          .returns_bias = returns_bias,
          .returns_normed = HasNorm && arguments.flag("return_layernorm_output")};
}

template <NormKind Kind>
Body norm_body(const Site& site, Arguments& arguments) {
  const Shape shape = arguments.sizes("normalized_shape", 4);
  const Norm norm(site, "", shape, {Kind, arguments.number("eps", 1e-5), arguments.flag("zero_centered_gamma")});
  return {.list_inputs = input_ending_in(shape),
          .run = [=](const Given& given) -> Results { return {norm(given.rows("input", shape[-1]), given)}; }};
}

Body mlp_body(const Site& site, Arguments& arguments) {
  MlpOptions options = arguments.mlp("eps");
  const bool returns_bias = arguments.flag("return_bias");
  options.adds_last_bias = !returns_bias;
  const Mlp mlp(site, options);
  const bool gathers = returns_gathered(arguments);
  return {.list_inputs = input_ending_in({options.width}),
          .run = [=](const Given& given) -> Results {
            const Tensor normed = mlp.norm()(given.rows("input", options.width), given);
            const Tensor entered = mlp.first().entered(normed, given);
            return {mlp(entered, given), returns_bias ? mlp.last().bias(given) : Tensor(), gathers ? entered : normed};
          },
          .ranks = options.parallel.ranks,
          .returns_bias = returns_bias,
          .returns_normed = arguments.flag("return_layernorm_output")};
}

bool is_cross(Arguments& arguments) { return arguments.choice("attention_type", {"self", "cross"}) == 1; }

Body core_attention_body(const Site& site, Arguments& arguments) {
  CoreOptions options = arguments.core("qkv_format", 0, arguments.sizes("kv_channels", 2));
  options.sight.masking = arguments.masking("attn_mask_type", "", "causal");
  options.sight.keys = is_cross(arguments) ? KeySide::own : KeySide::own_if_given;
  const CoreAttention attention(site, options);
  const auto list_inputs = [=](const Extents& extents, std::vector<Input>& inputs) {
    const auto add = [&](const char* name, int64_t tokens, int64_t heads, int64_t dim) {
      inputs.push_back({name, shape_in(options.format, extents.batch, tokens, {heads / options.parallel.ranks, dim})});
    };
    const int64_t keys = options.sight.keys == KeySide::own ? extents.keys : extents.tokens;
    add("query_layer", extents.tokens, options.heads, options.dim);
    add("key_layer", keys, options.groups, options.dim);
    add("value_layer", keys, options.groups, options.value_dim);
    attention.list_inputs(extents, inputs);
  };
  return {.list_inputs = list_inputs,
          .run = [=](const Given& given) -> Results {
            return {attention({given["query_layer"], given["key_layer"], given["value_layer"]}, given)};
          },
          .ranks = options.parallel.ranks};
}

Body multihead_body(const Site& site, Arguments& arguments) {
  MultiheadOptions options = arguments.multihead("qkv_format");
  options.core.sight.masking = arguments.masking("attn_mask_type", "", "causal");
  if (is_cross(arguments)) options.core.sight.keys = KeySide::own;
  const bool has_norm = arguments.flag("input_layernorm");
  if (!has_norm) options.input_norm = {};
  const bool returns_bias = arguments.flag("return_bias");
  options.adds_last_bias = !returns_bias;
  const Multihead attention(site, options);
  return {.list_inputs = std::bind_front(&Multihead::list_inputs, attention),
          .run = [attention, returns_bias, width = options.width](const Given& given) -> Results {
            const Tensor normed = attention.normed(given.rows("hidden_states", width), given);
            return {attention(normed, given), returns_bias ? attention.last().bias(given) : Tensor(), normed};
          },
          .ranks = options.core.parallel.ranks,
          .returns_bias = returns_bias,
          .returns_normed = arguments.flag("return_layernorm_output") && has_norm};
}

Body transformer_body(const Site& site, Arguments& arguments) {
  const TransformerOptions options = arguments.transformer();
  const Transformer layer(site, options);
  return {.list_inputs = std::bind_front(&Transformer::list_inputs, layer),
          .run = [layer, width = options.mlp.width](const Given& given) -> Results {
            return {layer(given.rows("hidden_states", width), given)};
          },
          .ranks = options.mlp.parallel.ranks};
}

Body softmax_body(const Site& /*site*/, Arguments& arguments) {
  const Masking masking = arguments.masking("attn_mask_type", "", "no_mask");
  const bool has_mask = masking.kind != MaskKind::none;
  const int64_t heads = arguments.size("num_attention_heads", 1);
  const float scale = arguments.number("scale", 1);
  const auto list_inputs = [=](const Extents& extents, std::vector<Input>& inputs) {
    const Shape scores{extents.batch, heads, extents.tokens, extents.keys};
    inputs.push_back({"input", scores});
    if (has_mask) inputs.push_back({masking.input, scores.with(1, 1), Input::Kind::mask});
  };
  return {.list_inputs = list_inputs, .run = [=](const Given& given) -> Results {
            const Tensor x = given["input"];
            op::require_rank("input", x, 4, "batch, heads, queries, keys");
            const Tensor hidden = has_mask ? mask_for(given, masking.input, x.shape()) : Tensor();
            return {masked_softmax(x, hidden, {scale, masking.window_for(x.size(2), x.size(3))})};
          }};
}

struct Kind {
  std::string_view name;
  Body (*make)(const Site&, Arguments&);
};

constexpr std::array<Kind, 9> kinds{{
    {"Linear", linear_body<false>},
    {"LayerNorm", norm_body<NormKind::layer>},
    {"RMSNorm", norm_body<NormKind::rms>},
    {"LayerNormLinear", linear_body<true>},
    {"LayerNormMLP", mlp_body},
    {"DotProductAttention", core_attention_body},
    {"MultiheadAttention", multihead_body},
    {"TransformerLayer", transformer_body},
    {"ScaledSoftmax", softmax_body},
}};

class BuiltLayer final : public Layer {
 public:
  BuiltLayer(const Kind& kind, Arguments arguments) : kind_(kind.name), body_(kind.make(Site(declared_), arguments)) {
    arguments.finish();
  }

  const std::vector<Parameter>& parameters() const override { return declared_.parameters; }
  const std::vector<std::string>& stateful_paths() const override { return declared_.stateful_paths; }

  std::vector<Input> inputs(const Extents& extents) const override {
    std::vector<Input> listed;
    body_.list_inputs(extents, listed);
    return listed;
  }

  std::vector<std::string> outputs() const override {
    std::vector<std::string> names{"output"};
    if (body_.returns_bias) names.emplace_back("bias");
    if (body_.returns_normed) names.emplace_back("layernorm_output");
    return names;
  }

  std::vector<Tensor> run(const Tensors& tensors, const Pass& pass) const override {
    try {
      const Given given(tensors, pass);
      check(given, pass);
      const Results results = body_.run(given);
      std::vector<Tensor> all{results.output};
      if (body_.returns_bias) all.push_back(cast(results.bias, results.output.dtype()));
      if (body_.returns_normed) all.push_back(results.normed);
      return all;
    } catch (const ArgumentError& error) {
      throw ArgumentError("{}: {}", kind_, error.what());
    }
  }

 private:
  void check(const Given& given, const Pass& pass) const {
    const int ranks = pass.tensor_group != nullptr ? pass.tensor_group->size() : 1;
    require(body_.ranks == 1 || ranks == body_.ranks, "tp_size is {}, but the tensor-parallel group has {} ranks",
            body_.ranks, ranks);
    for (const Parameter& parameter : parameters()) {
      const Tensor tensor = given[parameter.name];
      require(tensor.shape() == parameter.shape, "{} is {}, but must be {}", parameter.name, tensor.shape(),
              parameter.shape);
    }
  }

  std::string_view kind_;
  Declarations declared_;
  Body body_;
};

}  // namespace

std::vector<std::string_view> layer_kinds() {
  std::vector<std::string_view> names(kinds.size());
  std::ranges::transform(kinds, names.begin(), &Kind::name);
  return names;
}

std::unique_ptr<Layer> make_layer(std::string_view kind, const Config& options) {
  const auto* const found = std::ranges::find(kinds, kind, &Kind::name);
  require_input(found != kinds.end(), "the kind of layer is '{}', but must be one of {}", kind,
                fmt::join(layer_kinds(), ", "));
  try {
    return std::make_unique<BuiltLayer>(*found, Arguments(options.json()));
  } catch (const InputError& error) {
    throw InputError("{}: {}", kind, error.what());
  }
}

}  // namespace upslope::layers
