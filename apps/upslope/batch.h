#pragma once

#include <set>

#include "console.h"
#include "degree_flags.h"
#include "job_lines.h"
#include "upslope/engine/adapted_models.h"
#include "upslope/engine/earlier_job.h"
#include "upslope/engine/job.h"

namespace upslope::cli {

/// The jobs that one `generate` runs on one model: that of its flags, or those of a JSONL prompt file's lines.
class Batch {
 public:
  struct Entry {
    std::string place;  // This names the job's first line. It is empty if the flags are the whole job.
    Arguments arguments;
    Job::Plan plan;
    bool has_own_name;  // Otherwise its files are numbered with those of the other lines.
  };

  /// Reads any prompt file of jobs and any earlier job's record, but not yet the model.
  Batch(const Arguments& given, Console& console);

  /// Returns the command line's flags, completed from any earlier job.
  const Arguments& arguments() const { return arguments_; }
  bool has_lines() const { return !file_.empty(); }

  /// Opens the model and reads the first job, unless that is done.
  void open();
  /// With lines, this is the model without LoRAs.
  const std::shared_ptr<const Model>& model() const { return model_; }
  std::shared_ptr<const Model> model_for(const Entry& entry) const;
  /// Returns the first job's workload, from which the split among ranks is chosen.
  Workload workload(DType dtype);

  /// After open(), plans every job on every rank. With lines, it also checks that each fits `engine` and can write its
  /// files.
  void settle(const RankContext& rank_context, Engine* engine);
  const std::vector<Entry>& entries() const { return entries_; }
  /// The entries of lines hold no pictures, since those of all lines might not fit in memory. This reads them again.
  Job::Plan plan_with_inputs(const Entry& entry) const;

 private:
  class LineListener;
  struct Request {
    EarlierJob earlier;
    Arguments arguments;
    AdaptedModels::Adapted adapted;
    Job::Plan plan;
  };

  AdaptedModels::Adapted with_loras(const Arguments& arguments, Listener& listener) const;
  Request read(const JobLine& line);
  Entry settled(const JobLine& line, Request request, const RankContext& rank_context);
  void add(Entry entry);
  void name_files(size_t results);
  void check_files() const;

  Arguments::Values given_;
  Arguments arguments_;
  Console* console_;
  std::filesystem::path file_;
  std::vector<JobLine> lines_;  // Without a file, there is one line that changes nothing.
  std::shared_ptr<const Model> model_;
  std::unique_ptr<AdaptedModels> models_;  // This is null without a file, since the LoRAs then never change.
  std::optional<Request> first_;
  std::vector<Entry> entries_;
  std::set<std::string> said_;
};

}  // namespace upslope::cli
