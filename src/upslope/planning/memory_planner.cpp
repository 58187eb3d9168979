#include "upslope/planning/memory_planner.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "upslope/core/shape_device.h"
#include "upslope/models/model_inputs.h"
#include "upslope/parallel/host_values.h"
#include "upslope/sampling/pipeline.h"

namespace upslope {
namespace {

constexpr size_t mebibyte = size_t{1} << 20;
constexpr int64_t most_strips = 64;
constexpr int64_t thinnest_strip = 2;  // A strip with fewer rows of latents would be mostly halo.

/// Runs the parts of a job on a device that has only shapes, and returns their peak memory.
class DryRun {
 public:
  struct Steps {
    size_t weights;
    size_t rest;
  };

  DryRun(std::shared_ptr<const Model> model, Placement placement, const MemoryDemand& demand, const Mesh& mesh)
      : model_(std::move(model)),
        dtype_(placement.dtype),
        settings_(*demand.settings),
        inputs_(demand.inputs),
        stand_in_(mesh.parallel(), mesh.world().rank()),
        shapes_(placement.device->traits()) {}

  size_t prompts(int64_t count) {
    std::string longest;
    for (int64_t left = model_->most_prompt_tokens(settings_); left > 0; --left) longest += "a ";
    return peak_of({}, [&](Pipeline& pipeline) {
      encoded_.prompt = encoded_.negative_prompt =
          pipeline.encode_prompts(std::vector(static_cast<size_t>(count), longest), *inputs_, settings_)[0];
    });
  }

  size_t inputs(int64_t strips) {
    return peak_of({.encoder_strips = strips},
                   [&](Pipeline& pipeline) { encoded_.inputs = pipeline.encode_inputs(*inputs_, settings_); });
  }

  void check_weights() {
    peak_of({}, [&](Pipeline& pipeline) {
      for (size_t transformer = 0; transformer < model_->transformer_names().size(); ++transformer)
        pipeline.transformer(transformer);
    });
    for (const std::string& component : model_->transformer_names()) model_->weights(component).require_all_taken({});
  }

  Steps steps(double share) {
    size_t weights = 0;
    const auto denoise = [&](Pipeline& pipeline) {
      weights = load_each_transformer(pipeline);
      pipeline.denoise(settings_, encoded_);
    };
    const size_t peak = peak_of({.resident_share = share}, denoise, stand_in_);
    return {weights, peak - weights};
  }

  /// Returns the weights' bytes when all blocks are resident, and this share of them is unpacked.
  size_t unpacked_weights(double share) {
    size_t weights = 0;
    peak_of(
        {.unpacked_share = share}, [&](Pipeline& pipeline) { weights = load_each_transformer(pipeline); }, stand_in_);
    return weights;
  }

  /// Decodes as a single rank would, so that all ranks choose the same strips.
  size_t decoding(int64_t strips) {
    LocalCommunicator alone;
    const Tensor latents({model_->latent_shape(few_frames()), DType::f32}, shapes_);
    const auto decode = [&](Pipeline& pipeline) {
      pipeline.decoder().decode(latents, alone, {strips}, [](const Tensor& /*frame*/) {});
    };
    return peak_of({}, decode) + (model_->latent_shape(settings_).count() * sizeof(float));
  }

 private:
  /// Returns the bytes of the largest.
  size_t load_each_transformer(Pipeline& pipeline) {
    size_t weights = 0;
    for (size_t transformer = 0; transformer < model_->transformer_names().size(); ++transformer) {
      pipeline.transformer(transformer, settings_.shortcuts.quantize);
      weights = std::max(weights, shapes_.pool().statistics().in_use);
    }
    return weights;
  }

  /// A causal VAE reaches its peak memory by the third latent frame.
  Settings few_frames() const {
    return {.height = settings_.height,
            .width = settings_.width,
            .num_frames = std::min(settings_.num_frames, (2 * model_->geometry().temporal_scale) + 1)};
  }

  size_t peak_of(MemoryPlan plan, const std::function<void(Pipeline&)>& work, const Mesh& mesh = Mesh()) {
    Listener nobody;
    plan.is_dry_run = true;
    Pipeline pipeline(model_, {&shapes_, dtype_}, nobody, plan, mesh);
    shapes_.pool().reset_peak();
    work(pipeline);
    return shapes_.pool().statistics().peak_in_use;
  }

  std::shared_ptr<const Model> model_;
  DType dtype_;
  Settings settings_;
  const Inputs* inputs_;
  Mesh stand_in_;
  ShapeDevice shapes_;
  Pipeline::Encoded encoded_;
};

/// Fits each part of the job into `room`, and records the least memory that all of them need.
class Planner {
 public:
  Planner(DryRun& dry_run, size_t room) : dry_run_(&dry_run), room_(room) {}

  size_t least() const { return least_; }

  size_t need(size_t bytes) {
    least_ = std::max(least_, bytes);
    return bytes;
  }

  /// Sets `strips` to a small count that fits, or else to the count that needs the least memory, and returns the bytes
  /// needed. `rows` is the latents' height.
  size_t fit_strips(size_t (DryRun::*part)(int64_t), int64_t rows, int64_t& strips) {
    const int64_t most = std::min(rows / thinnest_strip, most_strips);
    size_t least = with_slack((dry_run_->*part)(1));
    for (int64_t count = 1; least > room_ && count < most;) {
      count = std::min(divide_up(3 * count, 2), most);
      if (const size_t bytes = with_slack((dry_run_->*part)(count)); bytes < least) {
        least = bytes;
        strips = count;
      }
    }
    return need(least);
  }

  /// Chooses the share of resident blocks.
  void fit_steps(MemoryPlan& plan) {
    const DryRun::Steps resident = dry_run_->steps(1);
    const auto total_at = [&](double share) {
      const DryRun::Steps steps = share == 1 ? resident : dry_run_->steps(share);
      plan.resident_share = share;
      plan.bytes.weights = with_gaps(steps.weights);
      plan.bytes.steps = with_slack(std::min(resident.rest, steps.rest));
      plan.bytes.on_copy_stream = room_for_transfers(resident.rest, steps.rest);
      return plan.bytes.weights + plan.bytes.steps + plan.bytes.on_copy_stream;
    };
    const size_t whole = total_at(1);
    if (whole <= room_) {
      need(whole);
      return;
    }
    if (need(std::min(total_at(0), whole)) > room_) return;
    double fits = 0;
    for (int halvings = 1; halvings <= 6; ++halvings) {
      if (const double more = fits + std::ldexp(1, -halvings); total_at(more) <= room_) fits = more;
    }
    total_at(fits);
  }

  /// Unpacks as many blocks as the memory allows that the rest of `plan` leaves, so that this never costs a graph or a
  /// reload. The share is in eighths, since a job with another share loads the transformer again.
  void unpack_what_fits(MemoryPlan& plan) {
    MemoryPlan::Bytes& bytes = plan.bytes;
    size_t others = bytes.steps + bytes.on_copy_stream + (plan.keeps_transformer ? bytes.decoding : 0);
    if (plan.stays_loaded) others = std::max(others, bytes.decoding + bytes.encoding);
    const auto weights_at = [&](int eighths) { return with_gaps(dry_run_->unpacked_weights(eighths / 8.0)); };
    int eighths = 8;
    size_t weights = weights_at(eighths);
    while (weights + others > room_ && --eighths > 0) weights = weights_at(eighths);
    if (eighths == 0 || weights <= bytes.weights) return;
    plan.unpacked_share = eighths / 8.0;
    bytes.weights = weights;
  }

 private:
  DryRun* dry_run_;
  size_t room_;
  size_t least_ = 0;
};

}  // namespace

size_t with_slack(size_t bytes) { return bytes + (bytes / 4) + (64 * mebibyte); }

size_t with_gaps(size_t weights) { return weights + (weights / 256); }

size_t room_for_transfers(size_t resident_peak, size_t streamed_peak) {
  return (streamed_peak - std::min(resident_peak, streamed_peak)) * 3 / 2;
}

std::string in_gibibytes(size_t bytes) {
  return fmt::format("{:.2f}GiB", std::ceil(static_cast<double>(bytes) / 0x1p30 * 100) / 100);
}

AvailableMemory AvailableMemory::of(Device& device, int ranks_on_device, const Mesh& mesh) {
  // Once a card's driver and libraries have loaded their kernels, they take about twice their memory at startup.
  const size_t reserved = device.pool().statistics().reserved;
  const size_t at_start = device.traits().maps_weights ? 0 : std::min(device.peak_memory() - reserved, 640 * mebibyte);
  const size_t own_free = (device.free_memory() + reserved + at_start) / ranks_on_device;
  const auto free =
      static_cast<size_t>(std::ranges::min(all_gather_scalar(static_cast<double>(own_free), mesh.world(), device)));
  const auto overhead =
      static_cast<size_t>(2 * std::ranges::max(all_gather_scalar(static_cast<double>(at_start), mesh.world(), device)));
  return {free, overhead};
}

MemoryPlan plan_memory(const std::shared_ptr<const Model>& model, Placement placement, const MemoryDemand& demand,
                       AvailableMemory available, const Mesh& mesh) {
  Device& device = *placement.device;
  const auto [free, overhead] = available;
  const size_t allowed = std::min(demand.budget.value_or(SIZE_MAX), free);
  const size_t room = allowed - std::min(allowed, overhead);

  const Settings& settings = *demand.settings;
  const int64_t rows = model->latent_shape(settings)[3];
  DryRun dry_run(model, placement, demand, mesh);
  Planner planner(dry_run, room);
  MemoryPlan plan;
  if (demand.prompts > 0) {
    plan.bytes.encoding = planner.need(with_slack(dry_run.prompts(demand.prompts)));
    if (encodes_inputs(*model, *demand.inputs)) {
      plan.bytes.encoding =
          std::max(plan.bytes.encoding, planner.fit_strips(&DryRun::inputs, rows, plan.encoder_strips));
    }
    dry_run.check_weights();
    planner.fit_steps(plan);
  }
  if (demand.decodes) plan.bytes.decoding = planner.fit_strips(&DryRun::decoding, rows, plan.decoder_strips);
  model->require_finite("vae");  // The VAE is small, and would otherwise fail only after all the steps.

  const bool is_budget = allowed < free;
  require_option(planner.least() <= room,
                 "{} {} {} {} {} {} needs {} with this model in {}, even with the weights streamed "
                 "and the VAE in strips, but {}. {}sk for a smaller or shorter clip",
                 Field{"width"}, settings.width, Field{"height"}, settings.height, Field{"num_frames"},
                 settings.num_frames, in_gibibytes(planner.least() + overhead), placement.dtype,
                 is_budget ? "--max_device_memory is " + in_gibibytes(allowed)
                           : fmt::format("{} has {} free", device.name(), in_gibibytes(free)),
                 is_budget ? "Allow that much, or a" : "Use another --device, or a");

  // A graph keeps a pass's memory for itself, and saves time only if the kernels are short.
  size_t used = plan.bytes.weights + plan.bytes.steps + plan.bytes.on_copy_stream;
  const bool is_one_sequence = mesh.stage().size() == 1 && mesh.parallel().pipeline_patches == 1;
  plan.uses_graph = !device.traits().maps_weights && is_one_sequence && plan.resident_share == 1 &&
                    plan.bytes.steps < 1024 * mebibyte && used + (3 * plan.bytes.steps) <= room;
  if (plan.uses_graph) {
    plan.overlaps_cfg_passes = mesh.replica().size() == 1 && model->is_guided(settings);
    plan.bytes.on_copy_stream = plan.overlaps_cfg_passes ? 2 * plan.bytes.steps : 0;
    plan.bytes.steps *= plan.overlaps_cfg_passes ? 2 : 3;
    used = plan.bytes.weights + plan.bytes.steps + plan.bytes.on_copy_stream;
  }
  plan.keeps_transformer = used + plan.bytes.decoding <= room;
  plan.stays_loaded = plan.keeps_transformer && plan.bytes.weights + plan.bytes.decoding + plan.bytes.encoding <= room;
  plan.loads_early = !device.traits().maps_weights && mesh.world().size() == 1 && plan.stays_loaded;
  const size_t beside_weights = used - plan.bytes.weights + plan.bytes.decoding + plan.bytes.encoding;
  // Beside a CPU's products, dequantising takes too little time to repay copying the weights out of their file.
  if (demand.prompts > 0 && plan.resident_share == 1 && !device.traits().maps_weights) planner.unpack_what_fits(plan);
  const size_t all_parts = plan.bytes.weights + beside_weights;
  plan.keeps_graphs = plan.uses_graph && mesh.replica().size() == 1 && all_parts <= room;
  plan.bytes.spare = room - std::min(room, all_parts);
  return plan;
}

}  // namespace upslope
