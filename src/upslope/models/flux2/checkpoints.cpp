#include "upslope/models/flux2/checkpoints.h"

#include "upslope/models/encoders/qwen/checkpoints.h"
#include "upslope/models/encoders/qwen/config.h"
#include "upslope/models/vae/checkpoints.h"

namespace upslope::flux2 {

CheckpointTables checkpoint_tables() {
  const std::string non_commercial = "the FLUX Non-Commercial License, which forbids commercial use";
  return {.components = {{.name = "vae", .architecture = &vae::flux2_architecture()},
                         {.name = "text_encoder",
                          .architecture = &qwen::architecture(),
                          .default_config = std::string(qwen::qwen3_4b_config)}},
          .licences = {{"FLUX.2-klein-9B", non_commercial}, {"FLUX.2-klein-base-9B", non_commercial}},
          .unsupported = {{"Flux2Pipeline",
                           "FLUX.2-dev, whose Mistral text encoder Upslope does not have. Use FLUX.2 klein, such as "
                           "black-forest-labs/FLUX.2-klein-4B"}}};
}

}  // namespace upslope::flux2
