#include "xdit_flags.h"

#include <map>

#include "upslope/core/error.h"

namespace upslope::cli {

void refuse_xdit_flag(const std::string& name) {
  constexpr const char* compiled = "Leave it out: there is nothing to compile or to choose";
  constexpr const char* planned = "Leave it out: a job fits itself to the device, or to --max_device_memory";
  constexpr const char* own_ranks = "Leave it out: the program starts its ranks, or joins mpirun or srun";
  static const std::map<std::string, const char*> remedies{
      {"attention_backend", compiled},
      {"use_torch_compile", compiled},
      {"use_onediff", compiled},
      {"use_cuda_graph", compiled},
      {"enable_tiling", planned},
      {"enable_slicing", planned},
      {"enable_model_cpu_offload", planned},
      {"enable_sequential_cpu_offload", planned},
      {"use_ray", own_ranks},
      {"ray_world_size", own_ranks},
      {"dit_parallel_size", own_ranks},
      {"vae_parallel_size", "Leave it out: all ranks share the decoding"},
      {"attn_layer_num_for_pp", "Leave it out: the stages get equally many blocks"},
      {"fully_shard_degree", "--tensor_parallel_degree splits the weights"},
      {"use_fp8_t5_encoder", "Leave it out: the text encoder is on the device a layer at a time"},
      {"use_fast_attn", "See --preset"},
      {"use_cache", "See --preset"},
      {"output_directory", "Give --output FOLDER/FILE"},
      {"input_images", "Give --image FILE"},
      {"download_dir", "Set HF_HUB_CACHE"},
      {"trust_remote_code", "Leave it out: no code of a model's is ever run"}};
  if (const auto found = remedies.find(name); found != remedies.end()) {
    throw InputError("--{} is a flag of xDiT's that Upslope lacks. {}", name, found->second);
  }
}

}  // namespace upslope::cli
