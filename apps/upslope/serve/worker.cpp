#include "serve/worker.h"

#include <future>

#include "upslope/core/cancellation.h"
#include "upslope/core/interrupt.h"
#include "upslope/engine/background_output.h"
#include "upslope/engine/job_record.h"
#include "upslope/io/mapped_file.h"
#include "upslope/io/media/picture_bytes.h"

namespace upslope::serve {
namespace {

/// Turns the stages' progress into one percentage.
class Percentage final : public Listener {
 public:
  Percentage(JobStore& store, size_t prompts, std::function<void()> on_step)
      : store_(&store), prompts_(static_cast<double>(prompts)), on_step_(std::move(on_step)) {}

  void finish_prompt() { ++finished_; }

  void steps_done(int64_t /*count*/) override { on_step_(); }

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
  std::function<void()> on_step_;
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

/// A job with its uploads decoded, its plan made and its output checked.
struct Worker::PreparedJob {
  PreparedJob(const StoredJob& job, const Catalogue& catalogue, const JobStore& store)
      : order(order_of(job, store)), model(catalogue.model_for(order)), plan(catalogue.plan_of(order, job.settings)) {
    plan.output = store.folder().output_of(job);
    output = std::make_unique<BackgroundOutput>(plan, std::nullopt);
  }

  Order order;
  std::shared_ptr<const Model> model;
  JobPlan plan;
  std::unique_ptr<BackgroundOutput> output;
};

/// Prepares the next job in another thread.
class Worker::Preparer {
 public:
  Preparer(const Catalogue& catalogue, const JobStore& store) : catalogue_(&catalogue), store_(&store) {}

  /// Begins on the job that is next in the queue, unless there is none or that has begun.
  void look_ahead() {
    std::optional<StoredJob> job = next_.valid() ? std::nullopt : store_->peek();
    if (!job) return;
    id_ = job->id;
    next_ = std::async(std::launch::async, [this, job = *std::move(job)] {
      try {
        return prepare(job);
      } catch (const Interrupted&) {
        request_interrupt();  // This thread consumed an interrupt that was meant for the running job.
        throw;
      }
    });
  }

  /// Returns the next job if it is ready. If its preparation failed, take() throws that.
  const PreparedJob* peek() const {
    if (!next_.valid() || next_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return nullptr;
    try {
      return next_.get().get();
    } catch (const std::exception&) {
      return nullptr;
    }
  }

  std::shared_ptr<PreparedJob> take(const StoredJob& job) {
    const auto next = std::move(next_);
    return next.valid() && id_ == job.id ? next.get() : prepare(job);  // The job that was next may have been deleted.
  }

 private:
  std::shared_ptr<PreparedJob> prepare(const StoredJob& job) const {
    return std::make_shared<PreparedJob>(job, *catalogue_, *store_);
  }

  const Catalogue* catalogue_;
  const JobStore* store_;
  std::string id_;
  std::shared_future<std::shared_ptr<PreparedJob>> next_;
};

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

std::shared_ptr<Worker::PreparedJob> Worker::run(const StoredJob& job, JobStore& store, Preparer& preparer) {
  // The job's record reaches the disk while the encoders run. The destructor waits for that.
  [[maybe_unused]] const auto starting = std::async(std::launch::async, [&] { store.start(job.id); });
  std::shared_ptr<PreparedJob> prepared = preparer.take(job);
  const Order& order = prepared->order;
  BackgroundOutput& output = *prepared->output;
  Percentage percentage(store, job.results(), [&] { preparer.look_ahead(); });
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
  const auto next_job = [&]() -> const JobPlan* {
    const PreparedJob* const next = preparer.peek();
    return next != nullptr && next->model == prepared->model ? &next->plan : nullptr;
  };
  engine_->run(prepared->model, prepared->plan, percentage,
               {.on_values = [&](std::span<const float> frame) { output.add(frame); },
                .on_prompt_done = finish_prompt,
                .is_cancelled = [&] { return store.is_cancelled(); },
                .wants_preview = [&] { return store.wants_preview(); },
                .on_preview = [&](const Picture& picture) { store.show(encode_png(picture)); },
                .next_job = next_job});
  return prepared;
}

void Worker::lead(JobStore& store) {
  Preparer preparer(*catalogue_, store);
  std::future<void> finishing;  // The destructor waits, so a job that has left the device is always recorded.
  const auto await_last_job = [&] {
    if (finishing.valid()) finishing.get();
  };
  while (true) {
    throw_if_interrupted();
    const std::optional<StoredJob> job = store.take();
    if (!job) continue;
    try {
      std::shared_ptr<PreparedJob> done = run(*job, store, preparer);
      await_last_job();
      finishing = std::async(std::launch::async, [&store, id = job->id, done = std::move(done)]() mutable {
        std::string failure;
        try {
          done->output->wait();
        } catch (const std::exception& error) {
          failure = error.what();
        }
        done.reset();
        store.finish(id, failure);
      });
    } catch (const Interrupted&) {
      // With several ranks, another rank's failure also arrives as an interrupt. A job that causes one must not be
      // retried for ever.
      hosts_ == nullptr || job->interruptions < 2 ? store.put_back()
                                                  : store.finish(job->id, "the server ended while this job ran");
      throw;
    } catch (const std::exception& error) {
      await_last_job();
      store.finish(job->id, error.what());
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
