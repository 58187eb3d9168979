#include "upslope/models/mmdit/joint_block.h"

#include "upslope/core/copy.h"
#include "upslope/core/deferral.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/norm.h"
#include "upslope/ops/tape.h"

namespace upslope::mmdit {
namespace {

std::array<nn::Parameters, 3> projections_of(const nn::Parameters& attention, QkvProjection::Modality modality) {
  if (modality == QkvProjection::Modality::image) return {attention / "to_q", attention / "to_k", attention / "to_v"};
  return {attention / "add_q_proj", attention / "add_k_proj", attention / "add_v_proj"};
}

std::array<nn::Parameters, 2> norms_of(const nn::Parameters& attention, QkvProjection::Modality modality) {
  if (modality == QkvProjection::Modality::image) return {attention / "norm_q", attention / "norm_k"};
  return {attention / "norm_added_q", attention / "norm_added_k"};
}

std::variant<nn::Mlp, nn::GatedMlp> feed_forward_of(const nn::Parameters& ffn, int64_t width, int64_t swiglu_width) {
  if (swiglu_width == 0) return nn::Mlp::feed_forward(ffn, width, 4 * width, Activation::gelu_tanh, width);
  const auto half = [&](int64_t i) {
    return (ffn / "linear_in").slice({i * swiglu_width, swiglu_width}, 2 * swiglu_width);
  };
  return nn::GatedMlp({half(0), half(1), ffn / "linear_out"}, width, swiglu_width);
}

Qkv in_heads(const Tensor& projected, int64_t dim) {
  const Tensor heads = projected.unflatten(3, {-1, dim});
  return {heads.select(2, 0), heads.select(2, 1), heads.select(2, 2)};
}

}  // namespace

Tensor clipped_if_fp16(const Tensor& x) {
  constexpr float largest = 65504;
  return x.dtype() == DType::f16 ? clamp(x, -largest, largest) : x;
}

std::vector<std::string> attention_layers() {
  return {"attn.to_q",       "attn.to_k",       "attn.to_v",       "attn.to_out.0",
          "attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj", "attn.to_add_out"};
}

nn::Linear output_projection(const Sizes& sizes, const nn::Parameters& parameters) {
  return {parameters,
          {.in = sizes.width(), .out = sizes.width(), .bias = sizes.has_bias, .own_inputs = {sizes.own(parameters)}}};
}

QkvProjection::QkvProjection(const Sizes& sizes, const nn::Parameters& attention, Modality modality)
    : QkvProjection(sizes, projections_of(attention, modality), norms_of(attention, modality)) {}

QkvProjection::QkvProjection(const Sizes& sizes, const std::array<nn::Parameters, 3>& layers,
                             const std::array<nn::Parameters, 2>& norms)
    : head_dim_(sizes.head_dim),
      width_(sizes.own(layers[0]).count),
      epsilon_(sizes.norm_epsilon),
      qkv_(layers,
           {.in = sizes.width(), .out = sizes.width(), .bias = sizes.has_bias, .own_outputs = sizes.own(layers[0])}),
      fuses_norm_(layers[0].device().traits().fuses_linears && layers[0].dtype() == DType::bf16 && sizes.has_qk_norm &&
                  sizes.head_dim == 128 && qkv_.fused() != nullptr) {
  if (!sizes.has_qk_norm) return;
  q_norm_ = norms[0].precise("weight", {sizes.head_dim});
  k_norm_ = norms[1].precise("weight", {sizes.head_dim});
}

QkvProjection::Buffers QkvProjection::buffers_for(const Tensor& x, const Tensor& rotation) const {
  const Tensor projected = nn::Projections<3>::place_for(x, width_);
  const auto [q, k, v] = in_heads(projected, head_dim_);
  // The norm's backward reads its input, which the fused kernel does not keep.
  if (!q_norm_ || (fuses_norm_ && rotation && !Tape::is_recording())) return {projected, {q, k, v}};
  return {projected, {Tensor(q.spec(), x.device()), Tensor(k.spec(), x.device()), v}};
}

void QkvProjection::operator()(const nn::Operand& x, const Tensor& rotation, const Buffers& buffers,
                               int64_t first) const {
  const auto own = [&](const Tensor& all) { return all.narrow(1, first, x.like().size(1)); };
  // The other stream may have chosen the buffers, and its weights may be of a form that is not fused.
  if (fuses_norm_ && rotation && buffers.qkv[0].shares_storage(buffers.projected)) {
    qkv_.fused()->qkv(x, {q_norm_, k_norm_, rotation, epsilon_}, own(buffers.projected).flatten(2, 3));
    return;
  }
  qkv_(x, own(buffers.projected));
  if (!q_norm_) return;
  const auto [q, k, v] = in_heads(own(buffers.projected), head_dim_);
  qk_norm_rotate(q, k, q_norm_, k_norm_, rotation, epsilon_, {own(buffers.qkv[0]), own(buffers.qkv[1])});
}

Qkv QkvProjection::operator()(const nn::Operand& x, const Tensor& rotation) const {
  const Buffers buffers = buffers_for(x.like(), rotation);
  (*this)(x, rotation, buffers, 0);
  return buffers.qkv;
}

JointBlock::PostAttention::PostAttention(const Sizes& sizes, const Options& options, const nn::Parameters& out,
                                         const nn::Parameters& ffn)
    : project(output_projection(sizes, out)), feed_forward(feed_forward_of(ffn, sizes.width(), options.swiglu_width)) {}

JointBlock::JointBlock(const Sizes& sizes, const nn::Parameters& parameters, const Options& options)
    : options_(options),
      epsilon_(sizes.norm_epsilon),
      text_qkv_(sizes, parameters / "attn", QkvProjection::Modality::text),
      image_qkv_(sizes, parameters / "attn"),
      image_post_(sizes, options, parameters / "attn.to_out.0", parameters / options.image_ffn) {
  if (!options.context_pre_only)
    text_post_.emplace(sizes, options, parameters / "attn.to_add_out", parameters / options.text_ffn);
  if (options.use_dual_attention) {
    image_attention_.emplace(QkvProjection(sizes, parameters / "attn2"),
                             output_projection(sizes, parameters / "attn2.to_out.0"));
  }
}

std::array<int64_t, 2> JointBlock::modulation_rows(const Options& options) {
  return {options.context_pre_only ? 2 : 6, options.use_dual_attention ? 9 : 6};
}

Tensor JointBlock::modulated_image(const Options& options, const Tensor& x, const Tensor& modulation,
                                   const SequenceShard& shard) {
  const auto [shift, scale] = modulation.narrow(1, modulation_rows(options)[0], 2).chunk<2>(1);
  return norm_modulate(shard.rows_of("image").of(x, 1), scale, shift, epsilon);
}

Tensor JointBlock::operator()(const Tensor& x, const Tensor& modulation, const Sequence& sequence,
                              const Tensor& of_references) const {
  // Each stream has a shift, a scale and a gate for attention, for the feed-forward, and for any second attention.
  const auto [text_count, image_count] = modulation_rows(options_);
  const Tensor of_text = modulation.narrow(1, 0, text_count);
  const Tensor of_image = modulation.narrow(1, text_count, image_count);
  const Tensor of_rest = Range{text_count, image_count}.of(of_references, 1);
  const auto row = [](const Tensor& rows, int64_t index) { return rows.narrow(1, index, 1); };
  const auto modulated = [&](const Tensor& tokens, const Tensor& by, int64_t at) {
    return nn::modulated(tokens, row(by, at + 1), row(by, at), epsilon_);
  };
  const Range text{0, sequence.shard->rows_of("text").count};
  const Range image{text.count, of_rest ? sequence.shard->rows_of("image").count : x.size(1) - text.count};
  const Range references{image.end(), x.size(1) - image.end()};

  const auto side_by_side = [&](const std::function<void()>& of_texts, const std::function<void()>& of_images) {
    if (image_post_.project.is_reduced()) {  // An all-reduce cannot be held back.
      of_texts();
      of_images();
    } else {
      Deferral::side_by_side(x.device(), of_texts, of_images);
    }
  };
  const QkvProjection::Buffers buffers = image_qkv_.buffers_for(x, sequence.rotation);
  const auto project = [&](const QkvProjection& qkv, Range rows, const nn::Operand& normed) {
    qkv(normed, rows.of(sequence.rotation, 0), buffers, rows.first);
  };
  const nn::Operand normed_text = text_post_ ? modulated(text.of(x, 1), of_text, 0)
                                             : nn::modulated(text.of(x, 1), row(of_text, 0), row(of_text, 1), epsilon_);
  side_by_side([&] { project(text_qkv_, text, normed_text); },
               [&] { project(image_qkv_, image, modulated(image.of(x, 1), of_image, 0)); });
  if (of_rest) project(image_qkv_, references, modulated(references.of(x, 1), of_rest, 0));
  const nn::Operand mixed = nn::attended(sequence.shard->attention(), buffers.qkv, x);
  image_post_.project.evaluate(mixed);

  Tensor y(x.spec(), x.device());
  const auto finish = [&](const PostAttention& post, Range rows, const Tensor& before, const Tensor& by) {
    const Tensor attended = post.project(mixed.rows(rows), {.gate = row(by, 2), .residual = before});
    const Epilogue epilogue{.gate = row(by, 5), .residual = attended, .into = rows.of(y, 1), .ends_block = true};
    std::visit([&](const auto& mlp) { mlp(modulated(attended, by, 3), epilogue); }, post.feed_forward);
  };
  Tensor before = image.of(x, 1);
  if (image_attention_) {
    const auto& [qkv, to_out] = *image_attention_;
    const Qkv own = qkv(modulated(before, of_image, 6), image.of(sequence.rotation, 0));
    before = to_out(nn::attended(sequence.shard->attention_within("image"), own, before),
                    {.gate = row(of_image, 8), .residual = before});
  }
  side_by_side(
      [&] { text_post_ ? finish(*text_post_, text, text.of(x, 1), of_text) : copy(text.of(x, 1), text.of(y, 1)); },
      [&] { finish(image_post_, image, before, of_image); });
  if (of_rest) finish(image_post_, references, references.of(x, 1), of_rest);
  return y;
}

}  // namespace upslope::mmdit
