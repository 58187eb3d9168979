#include "upslope/engine/background_output.h"

namespace upslope {

void BackgroundOutput::add(std::span<const float> values) {
  wait();
  if (++added_ % pieces_ != 0) {
    output_.add(values);
    return;
  }
  if (last_.span().empty()) last_ = HostBuffer<float>(values.size());
  parallel_copy(values, last_.span());
}

void BackgroundOutput::finish_prompt() {
  finishing_ = std::async(std::launch::async, [this] {
    output_.add(last_.span());
    output_.finish_prompt();
  });
}

void BackgroundOutput::poll() {
  if (finishing_.valid() && finishing_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) wait();
}

const Output& BackgroundOutput::wait() {
  if (finishing_.valid()) finishing_.get();
  return output_;
}

}  // namespace upslope
