#pragma once

// The MMDiT block of Esser et al. (2024). The text and image streams have their own weights,
// and meet in joint attention. Both lie in one sequence, text first, and each writes to its own rows, so that nothing
// is concatenated. A segment of reference pictures may follow the image, and takes the image's weights.

#include <optional>
#include <variant>

#include "upslope/nn/linear.h"
#include "upslope/parallel/attention_strategy.h"
#include "upslope/parallel/sequence.h"

namespace upslope::mmdit {

inline constexpr float epsilon = 1e-6F;

struct Sizes {
  int64_t heads;
  int64_t head_dim;
  bool has_qk_norm;
  bool has_bias = true;
  float norm_epsilon = epsilon;

  int64_t width() const { return heads * head_dim; }
  /// Returns the channels of this rank's heads under tensor parallelism.
  Range own(const nn::Parameters& parameters) const { return parameters.share(width(), head_dim); }
};

/// A shard of the joint sequence, with its rotary embedding.
struct Sequence {
  const SequenceShard* shard;
  Tensor rotation{};
};

/// One stream's QKV projection, with its QK norm and RoPE.
class QkvProjection {
 public:
  enum class Modality : uint8_t { image, text };

  QkvProjection(const Sizes& sizes, const nn::Parameters& attention, Modality modality = Modality::image);
  /// `layers` are the projections, and `norms` the QK norms, for weights that do not have the usual names.
  QkvProjection(const Sizes& sizes, const std::array<nn::Parameters, 3>& layers,
                const std::array<nn::Parameters, 2>& norms);

  /// Buffers for the queries, keys and values of all tokens, which both streams write to.
  struct Buffers {
    Tensor projected;  // The shape is [1, tokens, 3, this rank's width].
    Qkv qkv;
  };
  Buffers buffers_for(const Tensor& x, const Tensor& rotation) const;

  /// Writes the stream's results to the buffers' rows from `first` on.
  void operator()(const nn::Operand& x, const Tensor& rotation, const Buffers& buffers, int64_t first) const;
  /// Returns the queries, keys and values of a stream that attends alone.
  Qkv operator()(const nn::Operand& x, const Tensor& rotation) const;

 private:
  int64_t head_dim_;
  int64_t width_;
  float epsilon_;
  nn::Projections<3> qkv_;
  bool fuses_norm_;  // The projection itself applies the QK norm and RoPE.
  Tensor q_norm_;
  Tensor k_norm_;
};

/// Clamps an fp16 tensor to its finite range, as diffusers does after a block that may overflow.
Tensor clipped_if_fp16(const Tensor& x);

/// Returns the endings of the names of both streams' attention layers, which LoRAs usually train.
std::vector<std::string> attention_layers();

/// Returns the projection that follows attention.
nn::Linear output_projection(const Sizes& sizes, const nn::Parameters& parameters);

class JointBlock {
 public:
  struct Options {
    bool context_pre_only = false;    // The text gives only keys and values, and is not updated.
    bool use_dual_attention = false;  // The image also attends to itself alone, as in SD3.5 Medium.
    int64_t swiglu_width = 0;         // Unless this is 0, the feed-forwards have a SwiGLU of this width, and no GELU.
    const char* image_ffn = "ff";     // These are the names of the feed-forwards' weights.
    const char* text_ffn = "ff_context";
  };

  JointBlock(const Sizes& sizes, const nn::Parameters& parameters, const Options& options);

  /// Returns how many rows of modulation the text takes, and how many the image takes after them.
  static std::array<int64_t, 2> modulation_rows(const Options& options);

  /// Returns the image's rows after the block's first adaptive norm, which is the input of its attention.
  static Tensor modulated_image(const Options& options, const Tensor& x, const Tensor& modulation,
                                const SequenceShard& shard);

  /// x is [1, tokens, width], and `modulation` is fp32 [1, rows, width]. If `of_references` is given, in the same
  /// layout, it modulates the rows after the image instead.
  Tensor operator()(const Tensor& x, const Tensor& modulation, const Sequence& sequence,
                    const Tensor& of_references = {}) const;

 private:
  /// One stream's layers after attention: the output projection and the feed-forward.
  struct PostAttention {
    PostAttention(const Sizes& sizes, const Options& options, const nn::Parameters& out, const nn::Parameters& ffn);
    nn::Linear project;
    std::variant<nn::Mlp, nn::GatedMlp> feed_forward;
  };

  Options options_;
  float epsilon_;
  QkvProjection text_qkv_;
  QkvProjection image_qkv_;
  std::optional<PostAttention> text_post_;
  PostAttention image_post_;
  std::optional<std::pair<QkvProjection, nn::Linear>> image_attention_;
};

}  // namespace upslope::mmdit
