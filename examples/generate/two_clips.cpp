// usage: two_clips PROMPT [MODEL]
// Loads a model once, and writes clip_1.mp4 and clip_2.mp4 from two seeds.

#include <upslope/generator.h>

#include <iostream>

int main(int argc, char** argv) {
  if (argc < 2) {
    std::cerr << "usage: two_clips PROMPT [MODEL]\n";
    return 2;
  }
  try {
    upslope::Generator::Flags model;
    if (argc > 2) model.emplace("model", argv[2]);
    upslope::Generator generator(model);

    const auto show = [](int64_t step, double /*timestep*/) { std::cerr << "\rstep " << step + 1; };
    for (const std::string seed : {"1", "2"}) {
      const auto clip =
          generator.generate({{"prompt", argv[1]}, {"seed", seed}, {"num_inference_steps", "8"}}, {.step = show});
      clip.save("clip_" + seed + ".mp4");
      std::cerr << ": " << clip.shape()[1] << " frames on " << generator.device() << '\n';
    }
    upslope::Generator::shut_down();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
