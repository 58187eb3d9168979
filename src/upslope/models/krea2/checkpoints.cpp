#include "upslope/models/krea2/checkpoints.h"

#include "upslope/models/encoders/qwen/checkpoints.h"
#include "upslope/models/encoders/qwen/config.h"
#include "upslope/models/vae/causal/checkpoints.h"

namespace upslope::krea2 {

CheckpointTables checkpoint_tables() {
  return {.components = {{.name = "vae", .architecture = &vae::causal::architecture(vae::causal::Kind::qwen_image)},
                         {.name = "text_encoder",
                          .architecture = &qwen::architecture(),
                          .default_config = std::string(qwen::qwen3_vl_4b_config)}},
          .licences = {{"Krea-2",
                        "the Krea 2 Community License, which allows commercial use only below $1 million of revenue"}}};
}

}  // namespace upslope::krea2
