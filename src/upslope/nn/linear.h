#pragma once

#include <array>
#include <numeric>
#include <span>
#include <vector>

#include "upslope/nn/matrix.h"
#include "upslope/nn/operand.h"
#include "upslope/nn/parameters.h"
#include "upslope/ops/fused_linear.h"

namespace upslope::nn {

struct LinearShape {
  int64_t in;
  int64_t out;
  bool bias = true;
  Shape kernel{};  // The stored weight's trailing axes, if it is a convolution that embeds whole patches.
  /// With tensor parallelism, a rank computes only `own_outputs` (column parallel), or gets only `own_inputs` (row
  /// parallel). A row-parallel layer all-reduces its result, and can have no activation.
  std::optional<Range> own_outputs{};
  std::vector<Range> own_inputs{};
};

class Linear {
 public:
  Linear(const Parameters& parameters, const LinearShape& shape) : Linear(std::span(&parameters, 1), shape) {}
  /// Fuses several layers of one shape, and concatenates their outputs.
  Linear(std::span<const Parameters> layers, const LinearShape& shape);

  Tensor operator()(const Operand& x, const Epilogue& epilogue = {}) const;
  /// Returns silu(a) * b, where a and b are the halves of the output of a column-parallel layer that has no bias.
  Tensor swiglu(const Operand& x, const Tensor& into, bool is_read = true) const;
  /// Writes q, k and v to `into`, after their QK norm and RoPE, for a column-parallel layer that projects to all three.
  /// No tape may be recording.
  void qkv(const Operand& x, const QkNormRotation& then, const Tensor& into) const;

  /// Computes x in the form that this layer reads, so that several chains of layers can then share it.
  void evaluate(const Operand& x) const { input(x); }
  /// Returns false if a recomputed block leaves this product out, and no gradient needs the input's values either.
  bool reads_input(const Epilogue& epilogue) const;
  /// Whether the layer's result is summed over a tensor-parallel group.
  bool is_reduced() const { return reduce_group_ != nullptr; }

  /// Returns whether scales_for() and in_fp8() can be called.
  bool gives_fp8() const { return static_cast<bool>(output_bound_); }
  /// Returns per-row scales that are large enough for the layer's output not to overflow fp8.
  Tensor scales_for(const Operand& x) const { return bounding_scales(x.quantized(DType::fp8), output_bound_); }
  Quantized in_fp8(const Operand& x, Activation activation, const Quantized& place) const {
    return linear_in_fp8(x.quantized(DType::fp8), quantized_, bias_, activation, place);
  }

 private:
  friend class LoraSwapper;

  void load(std::span<const Parameters> layers, const LinearShape& shape);
  /// Takes the weights of `fresh`, which is this layer with other LoRAs. All copies of this layer change with it.
  Swap overwrite(const Linear& fresh) const;
  void keep(const Weight& weight, const Parameters& first);
  void fuse_all_reduce_if_even(const LinearShape& shape, Placement placement);
  Tensor matrix() const { return weight_->values(); }
  /// These two have no scales unless the layer is quantised.
  Quantized input(const Operand& x) const;
  Quantized factor() const;
  Tensor zeros_for(const Operand& x) const;
  Tensor product(const Operand& x, const Epilogue& epilogue) const;
  Tensor reduced_product(const Operand& x, const Epilogue& epilogue) const;

  int64_t out_ = 0;
  std::shared_ptr<Matrix> weight_;  // Either this or quantized_ is set, unless this rank's shard is empty.
  Quantized quantized_;
  int64_t rotation_ = 0;           // The input is rotated as the rows of quantized_ were.
  std::vector<Adapter> adapters_;  // There is one for each fused layer, or none.
  Tensor bias_;
  Tensor output_bound_;
  Communicator* reduce_group_ = nullptr;
  bool fuses_all_reduce_ = false;
};

/// Returns this rank's share of a feed-forward's hidden channels. Shares are multiples of up to 32 channels, which
/// suits 8-bit matmuls and most packed blocks, or of ConvRot's groups.
inline Range hidden_share(const Parameters& parameters, int64_t hidden) {
  return parameters.share(hidden, std::gcd(hidden, std::max<int64_t>(parameters.stored_rotation(), 32)));
}

/// Returns the layers as one matmul, unless that would copy the weights out of their file, the device would have to
/// copy the results apart, their weights are being trained, only some of them have adapters, or they are to run on
/// codes of different forms.
std::vector<Linear> fused_if_faster(std::span<const Parameters> layers, const LinearShape& shape);

/// Several projections of one input, such as q, k and v.
template <size_t Count>
class Projections {
 public:
  Projections(const std::array<Parameters, Count>& layers, const LinearShape& shape)
      : products_(fused_if_faster(layers, shape)) {}

  std::array<Tensor, Count> operator()(const Operand& x) const {
    if (products_.size() == 1) return products_[0](x).template chunk<Count>(-1);
    std::array<Tensor, Count> outputs;
    for (size_t i = 0; i < Count; ++i) outputs[i] = products_[i](x);
    return outputs;
  }

  /// Returns the one layer that computes all projections, or null if they are separate.
  const Linear* fused() const { return products_.size() == 1 ? products_.data() : nullptr; }

  /// Allocates an output [batch, tokens, Count, width] for the projections of x [batch, tokens, in].
  static Tensor place_for(const Tensor& x, int64_t width) {
    if (!x.device().traits().copies_views) return {{{x.size(0), x.size(1), Count, width}, x.dtype()}, x.device()};
    return Tensor({{Count, x.size(0), x.size(1), width}, x.dtype()}, x.device()).permute({1, 2, 0, 3});
  }

  /// Writes the projections to `place`, which is a range of the tokens of a tensor from place_for().
  void operator()(const Operand& x, const Tensor& place) const {
    for (int64_t i = 0; i < std::ssize(products_); ++i) {
      products_[i](x, {.into = products_.size() == 1 ? place.flatten(2, 3) : place.select(2, i)});
    }
  }

 private:
  std::vector<Linear> products_;
};

/// Two linear layers with an activation between them.
class Mlp {
 public:
  Mlp(Linear first, Activation activation, Linear second)
      : first_(std::move(first)), activation_(activation), second_(std::move(second)) {}
  /// diffusers' embedders, whose layers are linear_1 and linear_2.
  static Mlp embedder(const Parameters& parameters, int64_t in, Activation activation, int64_t out) {
    return {{parameters / "linear_1", {.in = in, .out = out}},
            activation,
            {parameters / "linear_2", {.in = out, .out = out}}};
  }
  /// diffusers' FeedForward.
  static Mlp feed_forward(const Parameters& parameters, int64_t in, int64_t hidden, Activation activation,
                          int64_t out) {
    const Range own = hidden_share(parameters, hidden);
    return {{parameters / "net.0.proj", {.in = in, .out = hidden, .own_outputs = own}},
            activation,
            {parameters / "net.2", {.in = hidden, .out = out, .own_inputs = {own}}}};
  }

  Tensor operator()(const Operand& x, const Epilogue& epilogue = {}) const {
    const auto plain = [&] { return first_(x, {.activation = activation_}); };
    const auto in_fp8 = [&] { return first_.in_fp8(x, activation_, {.scales = first_.scales_for(x)}); };
    return second_(Operand::piecewise(x.like(), plain, first_.gives_fp8(), in_fp8), epilogue);
  }

 private:
  Linear first_;
  Activation activation_;
  Linear second_;
};

/// silu(gate(x)) * up(x), with no biases (Shazeer 2020). x is [1, tokens, in].
class SwiGlu {
 public:
  /// Under tensor parallelism, this rank computes its hidden_share() of the outputs.
  SwiGlu(const Parameters& gate, const Parameters& up, int64_t in, int64_t hidden)
      : products_(
            fused_if_faster(std::array{gate, up},
                            {.in = in, .out = hidden, .bias = false, .own_outputs = hidden_share(gate, hidden)})) {}

  /// Unless the result `is_read`, its values may be left undefined.
  Tensor operator()(const Operand& x, const Tensor& into = {}, bool is_read = true) const;

 private:
  std::vector<Linear> products_;
};

/// A feed-forward with a SwiGLU and no biases, as in Llama.
class GatedMlp {
 public:
  struct Layers {
    Parameters gate;
    Parameters up;
    Parameters down;
  };

  GatedMlp(const Layers& layers, int64_t width, int64_t hidden)
      : swiglu_(layers.gate, layers.up, width, hidden),
        down_(layers.down,
              {.in = hidden, .out = width, .bias = false, .own_inputs = {hidden_share(layers.down, hidden)}}) {}

  // The bound on a product of two sums is too loose for fp8, so an 8-bit `down` quantises in a pass of its own.
  Tensor operator()(const Operand& x, const Epilogue& epilogue = {}) const {
    return down_(swiglu_(x, {}, down_.reads_input(epilogue)), epilogue);
  }

 private:
  SwiGlu swiglu_;
  Linear down_;
};

}  // namespace upslope::nn
