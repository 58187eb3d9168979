#pragma once

#include <functional>
#include <thread>

#include "support/stored.h"
#include "upslope/core/stopwatch.h"
#include "upslope/io/media/subprocess.h"

namespace upslope::test {

using Words = std::vector<std::string>;

inline Words operator+(Words first, const Words& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

inline bool comes_true(const std::function<bool()>& condition, double seconds) {
  for (const Stopwatch clock; clock.seconds() < seconds; std::this_thread::sleep_for(std::chrono::milliseconds(5))) {
    if (condition()) return true;
  }
  return false;
}

/// Runs the built program as a user does, in a folder of its own.
class Program : public testing::Test {
 protected:
  /// `variables` are NAME=VALUE.
  Words command(const Words& arguments, const Words& variables = {}) const {
    return Words{"env", "--default-signal=INT,HUP", "-C", here_.path()} + variables +
           Words{install_root() / "bin/upslope"} + arguments;
  }

  Subprocess::Outcome run(const Words& arguments, const Words& variables = {}) const {
    return Subprocess(command(arguments, variables)).finish();
  }

  /// Returns the command line of a job that takes a fraction of a second. `flags` override its own.
  static Words quick(const Words& flags) {
    return Words{
               "generate",     "--model", model_folder("wan-odd"), "--device", "cpu", "--height", "32", "--width", "48",
               "--num_frames", "5",       "--num_inference_steps", "2"} +
           flags;
  }

  Exact tensor_in(const std::string& file, const std::string& name) const {
    return values_of(Safetensors(here_ / file).weight(name).upload(open_device("cpu"), DType::f32));
  }

  Scratch here_;
};

}  // namespace upslope::test
