#pragma once

// A job's record is one JSON object of all that decides its result, under the names of the flags. It lists files by
// name, never by path, with their digests under "digests". Model::settings_in reads the settings back.

#include "upslope/core/host_communicator.h"
#include "upslope/engine/job_plan.h"
#include "upslope/options/arguments.h"
#include "upslope/parallel/mesh.h"

namespace upslope {

/// Returns each picture's height and width.
Json sizes_of(std::span<const Picture> pictures);
/// Returns a digest of each picture's pixels.
std::vector<std::string> digests_of(std::span<const Picture> pictures);

/// Returns the record of the model with its replaced components and LoRAs, which `arguments` named. It reads part of
/// every file, for its fingerprint.
Json model_record(const Model& model, const Arguments& arguments);

/// Adds a LoRA to its model's `record`. `digest` is its file's fingerprint.
void record_lora(Json& record, const ModelSource& lora, const std::string& digest);

/// Returns a fingerprint of the files that hold the model's transformers. LoRAs and other components do not change it.
std::string transformer_fingerprint(const Model& model);

/// Adds the job to its model's `record`.
Json job_record(Json record, const Model& model, const JobPlan& plan, DType dtype, const ParallelConfig& parallel = {});

/// Returns a flag whose files, LoRA strengths, dtype or PipeFusion settings differ between two records, or an empty
/// string. It ignores file names and sampling settings.
std::string flag_that_differs(const Json& record, const Json& other);

/// Broadcasts the first rank's `bytes` to every rank.
std::string from_first_rank(std::string bytes, HostCommunicator& hosts);

/// Gives every rank the first rank's settings and record. Throws an InputError if a rank has read other files.
void follow_first_rank(JobPlan& plan, const Model& model, HostCommunicator& hosts);

/// Returns every file that the model, its replaced components and its LoRAs are read from.
std::vector<std::filesystem::path> files_read_by(const Model& model);

}  // namespace upslope
