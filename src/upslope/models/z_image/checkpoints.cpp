#include "upslope/models/z_image/checkpoints.h"

#include "upslope/models/encoders/qwen/checkpoints.h"
#include "upslope/models/encoders/qwen/config.h"
#include "upslope/models/vae/checkpoints.h"

namespace upslope::z_image {

CheckpointTables checkpoint_tables() {
  return {.components = {{.name = "transformer"},
                         {.name = "vae",
                          .architecture = &vae::architecture(),
                          .default_config = R"({"scaling_factor": 0.3611, "shift_factor": 0.1159})"},
                         {.name = "text_encoder",
                          .architecture = &qwen::architecture(),
                          .default_config = std::string(qwen::qwen3_4b_config)}}};
}

}  // namespace upslope::z_image
