#include "upslope/train/data/row_encoder.h"

#include "upslope/core/copy.h"
#include "upslope/ops/reduce.h"
#include "upslope/train/data/schema.h"

namespace upslope::train {
namespace {

void require_finite(const std::map<std::string, Tensor>& tensors, const Model& model, const char* component) {
  for (const auto& [name, x] : tensors) {
    if (all_finite(x)) continue;
    model.require_finite(component);
    throw Error("the {} gave non-finite values (NaN or infinity). Try --dtype fp32", component);
  }
}

void add_tensor(std::vector<Cell>& row, const Tensor& batch) {
  const Tensor x = batch.select(0, 0);
  const std::vector<float> values = cast(x, DType::f32).to_host();
  row.insert(row.end(), {std::string(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)),
                         std::vector(x.shape().begin(), x.shape().end()), "float32"});
}

std::string id_of(const Sample& sample) {
  const std::string stem = std::filesystem::path(sample.file).replace_extension();
  return sample.fit.first_frame > 0 ? fmt::format("{}@{}", stem, sample.fit.first_frame) : stem;
}

}  // namespace

RowEncoder::RowEncoder(const Model& model, Settings settings, const EncodeContext& context)
    : model_(&model),
      settings_(std::move(settings)),
      context_(context),
      statistics_(model.training_info(), *context.placement.device) {}

// The text encoder's weights are uploaded for each call, so it gets many captions at once.
Conditioning RowEncoder::encode_caption(const std::string& caption,
                                        const std::function<std::vector<std::string>()>& others) {
  if (!texts_.contains(caption)) {
    texts_ = {{caption, {}}};
    for (const std::string& other : others()) texts_.try_emplace(other);
    std::vector<std::string> captions;
    captions.reserve(texts_.size());
    for (const auto& entry : texts_) captions.push_back(entry.first);
    const std::vector<Conditioning> encoded = model_->encode_prompts(captions, {}, settings_, context_);
    for (size_t i = 0; i < captions.size(); ++i) texts_[captions[i]] = encoded[i];
  }
  return texts_.at(caption);
}

std::vector<Cell> RowEncoder::row_of(const Sample& sample, const SampleFrames& frames,
                                     const std::function<std::vector<std::string>()>& next_captions) {
  const std::vector<Picture>& pictures = frames.clip.frames;
  Settings sized = settings_;
  sized.height = sample.fit.height;
  sized.width = sample.fit.width;
  sized.num_frames = std::ssize(pictures);
  sized = model_->training_settings(sized);

  const LatentSpecs specs = model_->latents(sized);
  Latents latents = model_->encode_frames(pictures, context_);
  latents[specs[0].name] = statistics_.stored(latents.at(specs[0].name));
  require_finite(latents, *model_, "vae");
  Conditioning conditioning = model_->encode_training_inputs(frames.inputs, sized, context_);
  require_finite(conditioning, *model_, model_->has("image_encoder") ? "image_encoder" : "vae");
  const Inputs seen = model_->prompt_inputs(frames.inputs);
  Conditioning text = seen.empty() ? encode_caption(sample.caption, next_captions)
                                   : model_->encode_prompts({&sample.caption, 1}, seen, sized, context_)[0];
  require_finite(text, *model_, "text_encoder");
  conditioning.merge(text);

  std::vector<Cell> row{id_of(sample)};
  for (const LatentSpec& spec : specs) add_tensor(row, latents.at(spec.name));
  for (const auto& [key, shape] : conditioning_shapes(*model_, !sample.control.empty()))
    add_tensor(row, conditioning.at(key));
  const auto rate = static_cast<double>(sample.fit.fps);
  row.insert(row.end(), {sample.file, sample.caption, frames.clip.is_still ? "image" : "video", sized.width,
                         sized.height, sized.num_frames, static_cast<double>(sized.num_frames) / rate, rate});
  return row;
}

}  // namespace upslope::train
