#pragma once

#include <chrono>

namespace upslope {

class Stopwatch {
 public:
  double seconds() const { return Stopwatch().seconds_since(*this); }
  double seconds_since(const Stopwatch& earlier) const {
    return std::chrono::duration<double>(start_ - earlier.start_).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace upslope
