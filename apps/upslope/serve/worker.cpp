#include "serve/worker.h"

#include "upslope/core/cancellation.h"
#include "upslope/core/interrupt.h"
#include "upslope/io/mapped_file.h"
#include "upslope/io/media/picture_bytes.h"
#include "upslope/pipelines/job_record.h"
#include "upslope/pipelines/output.h"

namespace upslope::serve {
namespace {

/// Turns the stages' progress into one percentage.
class Gauge final : public Listener {
 public:
  Gauge(JobStore& store, size_t prompts) : store_(&store), prompts_(static_cast<double>(prompts)) {}

  void finish_prompt() { ++finished_; }

  void progress(Stage stage, double done, int64_t total) override {
    constexpr double steps_share = 0.9;
    const double share = done / static_cast<double>(total);
    double of_prompt = 0;
    if (stage == Stage::denoise) of_prompt = steps_share * share;
    if (stage == Stage::decode) of_prompt = steps_share + ((1 - steps_share) * share);
    store_->report(stage_names[static_cast<size_t>(stage)], static_cast<int>(99 * (finished_ + of_prompt) / prompts_));
  }

 private:
  JobStore* store_;
  double prompts_;
  double finished_ = 0;
};

}  // namespace

std::string Worker::from_leader(std::string bytes) {
  constexpr size_t piece = size_t{1} << 16;  // every rank gets one from each, so they are small
  bytes.resize(hosts_->gather(bytes.size())[0]);
  std::vector<std::byte> gathered;
  for (size_t start = 0; start < bytes.size(); start += piece) {
    const auto part = std::as_writable_bytes(std::span(bytes)).subspan(start, std::min(piece, bytes.size() - start));
    gathered.resize(part.size() * hosts_->size());
    hosts_->all_gather(part, gathered);
    std::copy_n(gathered.begin(), part.size(), part.begin());
  }
  return bytes;
}

void Worker::run(StoredJob job, JobStore& store) {
  require<Error>(job.model == catalogue_->name, "it was for {}, but the server now has {}", job.model,
                 catalogue_->name);
  if (job.has_image) job.order.image = MappedFile(store.folder().image_of(job)).text();
  Gauge gauge(store, job.results());
  const auto& model = catalogue_->model_for(job.order);
  JobPlan plan = catalogue_->plan_for(job.order, gauge);
  plan.output = store.folder().output_of(job);
  plan.replaces_files = true;
  plan.record =
      job_record(model_record(*model, Arguments({})), *model, plan, catalogue_->placement.dtype, catalogue_->degrees);
  Output output(plan, std::nullopt);
  if (hosts_ != nullptr) {
    from_leader(Json(job.order).dump());
    from_leader(job.order.image);
  }
  const auto finish_prompt = [&](size_t /*index*/) {
    output.finish_prompt();
    gauge.finish_prompt();
  };
  // Several ranks can only leave a job together, between its steps.
  const CancellationScope cancellation([&] {
    if (hosts_ == nullptr && store.is_cancelled()) throw Cancelled();
  });
  session_->run(model, plan, gauge,
                {.on_values = [&](std::span<const float> frame) { output.add(frame); },
                 .on_prompt_done = finish_prompt,
                 .is_cancelled = [&] { return store.is_cancelled(); },
                 .wants_preview = [&] { return store.wants_preview(); },
                 .on_preview = [&](const Picture& picture) { store.show(encode_png(picture)); }});
}

void Worker::lead(JobStore& store) {
  while (true) {
    throw_if_interrupted();
    const std::optional<StoredJob> job = store.take();
    if (!job) continue;
    try {
      run(*job, store);
      store.finish("");
    } catch (const Interrupted&) {
      // With several ranks, this is also how another's failure arrives, and a job that does that must not keep coming
      // back.
      hosts_ == nullptr || job->interruptions < 2 ? store.put_back()
                                                  : store.finish("the server ended while this job ran");
      throw;
    } catch (const std::exception& error) {
      store.finish(error.what());
      if (!session_->is_usable()) throw;
      catalogue_->placement.device->stream().synchronize();  // throws if the device is lost
    }
  }
}

void Worker::follow() {
  Listener nobody;
  while (true) {
    auto order = Json::parse(from_leader("")).get<Order>();
    order.image = from_leader("");
    const JobPlan plan = catalogue_->plan_for(order, nobody);
    try {
      session_->run(catalogue_->model_for(order), plan, nobody, {});
    } catch (const std::exception&) {
      if (!session_->is_usable()) throw;
    }
  }
}

}  // namespace upslope::serve
