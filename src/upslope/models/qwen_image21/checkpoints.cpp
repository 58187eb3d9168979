#include "upslope/models/qwen_image21/checkpoints.h"

#include "upslope/models/encoders/qwen/checkpoints.h"
#include "upslope/models/encoders/qwen/config.h"
#include "upslope/models/vae/causal/checkpoints.h"

namespace upslope::qwen_image21 {

CheckpointTables checkpoint_tables() {
  return {.components = {{.name = "transformer"},
                         {.name = "vae", .architecture = &vae::causal::architecture(vae::causal::Kind::qwen_image21)},
                         {.name = "text_encoder",
                          .architecture = &qwen::architecture(),
                          .default_config = std::string(qwen::qwen3_vl_8b_config)}},
          .licences = {{"Qwen-Image-2.1", "the Qwen Research licence, which forbids commercial use"}}};
}

}  // namespace upslope::qwen_image21
