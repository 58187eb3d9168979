#include "upslope/train/training_config.h"

#include <cmath>
#include <numbers>

namespace upslope::train {

TrainingConfig TrainingConfig::defaults_for(const Model& model) {
  const TrainingInfo info = model.training_info();
  TrainingConfig config{.lora_target_modules = info.lora_targets, .training_cfg_rate = info.caption_dropout};
  if (info.has_logit_normal_timesteps) config.weighting_scheme = TimestepWeighting::logit_normal;
  const SchedulerConfig& scheduler = model.scheduler();
  if (!scheduler.dynamic && !scheduler.shift_above_480p) config.flow_shift = scheduler.shift;
  return config;
}

double TrainingConfig::rate_after(int64_t done) const {
  if (done < lr_warmup_steps) return learning_rate * static_cast<double>(done) / static_cast<double>(lr_warmup_steps);
  const double progress = static_cast<double>(done - lr_warmup_steps) /
                          static_cast<double>(std::max<int64_t>(max_train_steps - lr_warmup_steps, 1));
  if (lr_scheduler == RateSchedule::linear) return learning_rate * (1 - progress);
  if (lr_scheduler == RateSchedule::cosine) return learning_rate * (1 + std::cos(std::numbers::pi * progress)) / 2;
  return learning_rate;
}

const OptionTable<TrainingConfig>& training_options() {
  using C = TrainingConfig;
  constexpr double most_steps = 100'000'000;
  static const OptionTable<C> table({
      {"lora_rank",
       member(&C::lora_rank),
       "The LoRA's rank; 32 by default. 0 trains all of the transformer's weights",
       {{0, 1024}}},
      {"lora_alpha",
       member(&C::lora_alpha),
       "The LoRA is scaled by this over its rank; the rank by default",
       {{1e-3, 1e5}}},
      {"lora_target_modules", member(&C::lora_target_modules),
       "The layers whose names end in these get a LoRA; by default the model's usual ones"},
      {"max_train_steps",
       member(&C::max_train_steps),
       "The number of optimiser steps; 1000 by default",
       {{1, most_steps}}},
      {"train_batch_size",
       member(&C::train_batch_size),
       "The clips in a batch, over all devices; 1 by default",
       {{1, 65536}}},
      {"gradient_accumulation_steps",
       member(&C::gradient_accumulation_steps),
       "The batches in a step; 1 by default",
       {{1, 65536}}},
      {"learning_rate",
       member(&C::learning_rate),
       "1e-4 by default, or 1e-5 when all weights are trained",
       {{0, 1e38}}},
      {"lr_scheduler",
       choice<RateSchedule>(
           {{"constant", RateSchedule::constant}, {"linear", RateSchedule::linear}, {"cosine", RateSchedule::cosine}},
           &C::lr_scheduler),
       "constant (the default), linear or cosine"},
      {"lr_warmup_steps",
       member(&C::lr_warmup_steps),
       "The steps in which the learning rate rises from 0; none by default",
       {{0, most_steps}}},
      {"weight_decay", member(&C::weight_decay), "AdamW's weight decay; 1e-4 by default", {{0, 1000}}},
      {"max_grad_norm",
       member(&C::max_grad_norm),
       "Gradients are clipped to this norm; 1 by default, and 0 for no clipping",
       {{0, 1e38}}},
      {"training_cfg_rate",
       member(&C::training_cfg_rate),
       "The share of clips whose caption is dropped, for classifier-free guidance; by default 0.1 for video and 0 for "
       "pictures",
       {{0, 1}}},
      {"weighting_scheme",
       choice<TimestepWeighting>(
           {{"uniform", TimestepWeighting::uniform}, {"logit_normal", TimestepWeighting::logit_normal}},
           &C::weighting_scheme),
       "How timesteps are drawn: uniform or logit_normal; by default as the model was trained"},
      {"flow_shift",
       member(&C::flow_shift),
       "Higher values draw more timesteps at high noise; the model's own shift by default",
       {{0.01, 100}}},
      {"num_latent_t", member(&C::num_latent_t), "Cut each clip to this many latent frames", {{1, 1 << 15}}},
      {"validation_split",
       member(&C::validation_split),
       "The share of the files that is held out, for a validation loss at each checkpoint; none by default",
       {{0, 0.9}}},
      {"recompute",
       choice<Recompute>({{"auto", Recompute::automatic},
                          {"selective", Recompute::selective},
                          {"full", Recompute::full},
                          {"none", Recompute::none}},
                         &C::recompute),
       "Activation recomputation, which saves memory: selective, full, none, or auto, the default"},
      {"quantize_base",
       choice<BaseQuantization>(
           {{"auto", BaseQuantization::automatic}, {"none", BaseQuantization::none}, {"int8", BaseQuantization::int8}},
           &C::quantize_base),
       "Keep the frozen weights in int8, or not. The default is auto: only if the device is too small without that"},
      {"seed", member(&C::seed), "The seed of the clips' order, the noise and the LoRA's first values; 42 by default"},
  });
  return table;
}

void to_json(Json& json, const TrainingConfig& config) {
  json = training_options().record(config);
  if (config.lora_rank > 0) return;
  json.erase("lora_alpha");
  json.erase("lora_target_modules");
}

}  // namespace upslope::train
