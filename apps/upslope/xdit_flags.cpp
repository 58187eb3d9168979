#include "xdit_flags.h"

#include <set>

#include "upslope/io/text/unicode.h"

namespace upslope::cli {
namespace {

void require_exact_backend(const Arguments& arguments, const std::string& flag) {
  static const std::set<std::string> exact{"SDPA",    "SDPA_MATH", "SDPA_EFFICIENT", "SDPA_FLASH", "FLASH",
                                           "FLASH_3", "FLASH_4",   "CUDNN",          "AITER",      "NPU"};
  const std::string name = arguments.text(flag, "SDPA");
  require_input(
      valid_utf8_prefix(name) == name.size() && exact.contains(to_upper(name)),
      "--{} {:.80} is none of xDiT's exact backends, and Upslope lacks the others. For approximate attention, "
      "give --attention_bits 8 or --attention_share",
      flag, name);
}

}  // namespace

Flags harmless_xdit_flags() {
  constexpr auto nothing = Flag::Takes::nothing;
  constexpr const char* compiled = "There is nothing to compile";
  constexpr const char* chosen = "The fastest exact kernel is always used";
  constexpr const char* planned = "A job fits itself to the device, or to --max_device_memory";
  constexpr const char* own_ranks = "The degrees or --num_devices give the number of ranks";
  constexpr const char* decoded = "All ranks always share the decoding";
  constexpr const char* sharded = "Only --tensor_parallel_degree and PipeFusion split the weights";
  return in_group("Accepted for xDiT's scripts, with no effect",
                  {{"use_torch_compile", "", compiled, nothing},
                   {"use_onediff", "", compiled, nothing},
                   {"use_cuda_graph", "", "Graphs are used wherever they help", nothing},
                   {"warmup_calls", "N", compiled},
                   {"attention_backend", "NAME", chosen},
                   {"cross_attention_backend", "NAME", chosen},
                   {"use_vae_channels_last_format", "", "The VAE always has its channels last", nothing},
                   {"enable_tiling", "", planned, nothing},
                   {"enable_slicing", "", planned, nothing},
                   {"enable_model_cpu_offload", "", planned, nothing},
                   {"enable_sequential_cpu_offload", "", planned, nothing},
                   {"batch_size", "N", "Prompts run one at a time. For several results, give --num_images_per_prompt"},
                   {"use_ray", "", own_ranks, nothing},
                   {"ray_world_size", "N", own_ranks},
                   {"dit_parallel_size", "N", own_ranks},
                   {"use_parallel_vae", "", decoded, nothing},
                   {"vae_parallel_size", "N", decoded},
                   {"attn_layer_num_for_pp", "N", "The stages get equally many blocks", Flag::Takes::several},
                   {"split_scheme", "NAME", "Each weight is split in the way that its layer needs"},
                   {"shard_dit", "", sharded, nothing},
                   {"fully_shard_degree", "N", sharded},
                   {"no_reshard_after_forward", "", sharded, nothing},
                   {"memory_efficient_sharding", "", sharded, nothing},
                   {"shard_t5_encoder", "", "The text encoder is on the device a layer at a time", nothing},
                   {"no_use_resolution_binning", "", "Sizes are never binned", nothing},
                   {"trust_remote_code", "", "No code of a model's is ever run", nothing}});
}

void note_xdit_flags(const Arguments& arguments, Listener& listener) {
  for (const char* flag : {"attention_backend", "cross_attention_backend"}) require_exact_backend(arguments, flag);
  for (const Flag& flag : harmless_xdit_flags()) {
    if (arguments.has(flag.name))
      listener.note(fmt::format("xDiT's --{} is not needed, and has no effect. {}", flag.name, flag.help));
  }
}

void refuse_xdit_flag(const std::string& name) {
  static const std::vector<std::pair<std::set<std::string>, const char*>> remedies{
      {{"use_fp8_t5_encoder"}, "Leave it out: the text encoder is on the device a layer at a time"},
      {{"use_int8_gemms"}, "Give --quantize int8 --attention_bits 16"},
      {{"use_fp4_gemms", "fp8_precision_override_prefix_patterns", "fp8_precision_override_suffix_patterns",
        "use_hybrid_gemm_schedule", "num_hybrid_gemm_high_precision_steps"},
       "See --quantize"},
      {{"use_fast_attn", "use_cache", "n_calib", "threshold", "window_size", "coco_path"}, "See --preset"},
      {{"use_hybrid_attn_schedule", "hybrid_attn_schedule", "hybrid_attn_low_precision_backend",
        "hybrid_attn_high_precision_backend", "num_hybrid_attn_high_precision_steps"},
       "See --attention_bits and --exact_attention_steps"},
      {{"use_ssta_sparse_text_to_image", "spargeattn_simthreshold", "spargeattn_cdfthreshold",
        "spargeattn_reorder_sequence", "use_spargeattn_static_block_mask", "use_spargeattn_head_balance"},
       "See --attention_share"},
      {{"num_iterations", "profile", "profile_wait", "profile_warmup", "profile_active"}, "See `upslope bench`"},
      {{"distilled_transformer_path", "distilled_transformer_2_path"}, "Give --transformer or --transformer_2"},
      {{"output_directory"}, "Give --output FOLDER/"},
      {{"input_images", "img_file_path"}, "Give --image FILE"},
      {{"resize_input_images"}, "Crop the picture first: it is stretched to --width and --height"},
      {{"task"}, "Leave it out: the model and the inputs decide the task"},
      {{"dataset_path"}, "Give --prompt_file FILE"},
      {{"download_dir"}, "Set HF_HUB_CACHE"}};
  for (const auto& [names, remedy] : remedies)
    require_input(!names.contains(name), "--{} is a flag of xDiT's that Upslope lacks. {}", name, remedy);
}

}  // namespace upslope::cli
