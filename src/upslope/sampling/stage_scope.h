#pragma once

#include "upslope/core/stopwatch.h"
#include "upslope/sampling/pipeline.h"

namespace upslope {

/// Times a stage, and reports its progress. Loading that happens within it does not count towards it.
class Pipeline::StageScope {
 public:
  StageScope(Pipeline& pipeline, Stage stage, int64_t total)
      : pipeline_(&pipeline), stage_(stage), total_(total), loading_(pipeline.seconds(Stage::load)) {
    reach(0);
  }

  void reach(double done) {
    done_ = done;
    if (done < static_cast<double>(total_)) pipeline_->listener_->progress(stage_, done, total_);
  }
  void advance(double more = 1) { reach(done_ + more); }

  void finish() const {
    pipeline_->device().stream().synchronize();
    pipeline_->seconds(stage_) += clock_.seconds() - (pipeline_->seconds(Stage::load) - loading_);
    pipeline_->listener_->progress(stage_, static_cast<double>(total_), total_);
    for (const std::string& reason : pipeline_->device().diagnostics().declined) {
      if (!pipeline_->declined_.insert(reason).second) continue;
      pipeline_->listener_->warn(fmt::format("plainer kernels ran, which may be slower, since {}", reason));
    }
  }

 private:
  Pipeline* pipeline_;
  Stage stage_;
  int64_t total_;
  double loading_;
  double done_ = 0;
  Stopwatch clock_;
};

}  // namespace upslope
