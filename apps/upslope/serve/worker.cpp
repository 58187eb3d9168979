#include "serve/worker.h"

#include "upslope/core/cancellation.h"
#include "upslope/core/interrupt.h"
#include "upslope/engine/job_record.h"
#include "upslope/engine/output.h"
#include "upslope/io/mapped_file.h"
#include "upslope/io/media/picture_bytes.h"

namespace upslope::serve {
namespace {

/// Turns the stages' progress into one percentage.
class Percentage final : public Listener {
 public:
  Percentage(JobStore& store, size_t prompts) : store_(&store), prompts_(static_cast<double>(prompts)) {}

  void finish_prompt() { ++finished_; }

  void progress(Stage stage, double done, int64_t total) override {
    constexpr double steps_share = 0.9;
    const double share = done / static_cast<double>(total);
    double of_prompt = 0;
    if (stage == Stage::denoise) of_prompt = steps_share * share;
    if (stage == Stage::decode) of_prompt = steps_share + ((1 - steps_share) * share);
    store_->report(stage, done, total, (finished_ + of_prompt) / prompts_);
  }

 private:
  JobStore* store_;
  double prompts_;
  double finished_ = 0;
};

/// The job's order, with its uploads.
Order order_of(const StoredJob& job, const JobStore& store) {
  Order order = job.order;
  for (const auto& [input, count] : job.uploads) {
    for (size_t i = 0; i < count; ++i)
      order.uploads[input].emplace_back(MappedFile(store.folder().upload_of(job, input, i)).text());
  }
  return order;
}

}  // namespace

void Worker::queue_stored_jobs(JobStore& store) const {
  store.review_queue([&](StoredJob& job) {
    try {
      // A job of version 1 identifies its model only by name.
      const bool has_digests = job.settings.contains("digests");
      require_input(has_digests || job.model == catalogue_->name,
                    "it was ordered with --model {}, and this server has {}", job.model, catalogue_->name);
      const JobPlan plan = catalogue_->plan_of(order_of(job, store), job.settings);
      engine_->dry_run(catalogue_->model_for(job.order), plan);
      if (!has_digests) job.settings.update(plan.record_of(0, 1));
    } catch (const InputError& error) {
      job.waits_for = error.what();
    } catch (const Json::exception& error) {
      job.waits_for = fmt::format("its settings are damaged ({})", error.what());
    }
  });
}

void Worker::run(const StoredJob& job, JobStore& store) {
  const Order order = order_of(job, store);
  Percentage percentage(store, job.results());
  const auto model = catalogue_->model_for(order);
  JobPlan plan = catalogue_->plan_of(order, job.settings);
  plan.output = store.folder().output_of(job);
  Output output(plan, std::nullopt);
  if (hosts_ != nullptr) {
    from_first_rank(Json::array({order, job.settings, job.uploads}).dump(), *hosts_);
    for (const auto& [input, files] : order.uploads) {
      for (const std::string& file : files) from_first_rank(file, *hosts_);
    }
  }
  const auto finish_prompt = [&](size_t /*index*/) {
    output.finish_prompt();
    percentage.finish_prompt();
  };
  // Several ranks can only leave a job together, between its steps.
  const CancellationScope cancellation([&] {
    if (hosts_ == nullptr && store.is_cancelled()) throw Cancelled();
  });
  engine_->run(model, plan, percentage,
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
      // With several ranks, another rank's failure also arrives as an interrupt. A job that causes one must not be
      // retried for ever.
      hosts_ == nullptr || job->interruptions < 2 ? store.put_back()
                                                  : store.finish("the server ended while this job ran");
      throw;
    } catch (const std::exception& error) {
      store.finish(error.what());
      if (!engine_->is_usable()) throw;
      catalogue_->placement.device->stream().synchronize();  // This throws if the device is lost.
    }
  }
}

void Worker::follow() {
  Listener nobody;
  while (true) {
    const Json job = Json::parse(from_first_rank("", *hosts_));
    auto order = job[0].get<Order>();
    for (const auto& [input, count] : job[2].items()) {
      for (size_t i = 0; i < count; ++i) order.uploads[input].push_back(from_first_rank("", *hosts_));
    }
    const JobPlan plan = catalogue_->plan_of(order, job[1]);
    try {
      engine_->run(catalogue_->model_for(order), plan, nobody, {});
    } catch (const std::exception&) {
      if (!engine_->is_usable()) throw;
    }
  }
}

}  // namespace upslope::serve
