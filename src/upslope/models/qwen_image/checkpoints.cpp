#include "upslope/models/qwen_image/checkpoints.h"

#include "upslope/models/encoders/qwen/checkpoints.h"
#include "upslope/models/encoders/qwen/config.h"
#include "upslope/models/vae/causal/checkpoints.h"

namespace upslope::qwen_image {

CheckpointTables checkpoint_tables() {
  return {.components = {{.name = "vae", .architecture = &vae::causal::architecture(vae::causal::Kind::qwen_image)},
                         {.name = "text_encoder",
                          .architecture = &qwen::architecture(),
                          .default_config = std::string(qwen::qwen2_5_vl_7b_config)}}};
}

}  // namespace upslope::qwen_image
