// However a job fails, it ends soon, with one message that names the rank, and leaves nothing behind.

#include <sys/mman.h>

#include <algorithm>
#include <csignal>
#include <sstream>
#include <thread>

#include "support/files.h"
#include "support/ranks.h"
#include "upslope/core/copy.h"
#include "upslope/core/environment.h"
#include "upslope/core/error.h"
#include "upslope/core/host_links.h"
#include "upslope/core/platform.h"
#include "upslope/core/stopwatch.h"
#include "upslope/distributed/launched.h"
#include "upslope/io/pending_file.h"

namespace upslope::test {
namespace {

MARK_FILE(distributed);

constexpr double short_timeout = 1.5;

void say(const std::string& line) { EXPECT_TRUE(Descriptor(dup(STDOUT_FILENO)).write_all(line + '\n')); }

/// The steady clock is the same in every process.
double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

void sum_something(Communicator& world, Device& device) {
  const Tensor x = zeros({{50000}, DType::f32}, device);
  world.all_reduce(x).wait();
  x.to_host();
}

struct Fault {
  int rank;  // The rank that fails, or -1 for all of them.
  std::function<void()> inject;
  int status;
  std::string message;
  bool rank_0_unwinds = true;
};

class DistributedFailure : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (const std::string obstacle = obstacle_to(launch_); !obstacle.empty()) GTEST_SKIP() << obstacle;
  }

  /// Injects the fault between two steps, while a transfer is in flight.
  void expect_clean_end(const Fault& fault) const {
    const auto outcome = outcome_on_ranks(launch_, [&](Communicator& world, Device& device) {
      say(fmt::format("process {}", getpid()));
      try {
        sum_something(world, device);
        world.barrier();
        const Pending dropped = world.all_reduce(zeros({{50000}, DType::f32}, device));
        if (fault.rank < 0 || fault.rank == world.rank()) {
          say(fmt::format("at {}", now()));
          fault.inject();
        }
        while (true) sum_something(world, device);  // A rank that was stopped may still finish one all-reduce.
      } catch (const std::exception&) {
        if (world.rank() == 0) say("unwound");
        throw;
      }
    });
    EXPECT_EQ(outcome.status, fault.status);
    EXPECT_EQ(std::ranges::count(outcome.errors, '\n'), 1) << outcome.errors;
    EXPECT_TRUE(contains_all(outcome.errors, {"upslope: error: rank ", fault.message}));
    EXPECT_TRUE(contains_all(outcome.output, {"process ", "at ", fault.rank_0_unwinds ? "unwound" : ""}));
    std::istringstream words(outcome.output);
    for (std::string word; words >> word;) {
      if (double when = 0; word == "at" && words >> when) {
        EXPECT_LT(now() - when, 10);
      } else if (pid_t id = 0; word == "process" && words >> id) {
        EXPECT_NE(kill(id, 0), 0) << "a process is left";
      }
    }
  }

  static Launch with_timeout(double seconds) { return {3, GetParam(), "device", seconds}; }

  Launch launch_ = with_timeout(60);
};

INSTANTIATE_TEST_SUITE_P(, DistributedFailure, testing::ValuesIn(platform_names()),
                         [](const auto& named) { return named.param + "_device"; });

void throw_input_error() { throw InputError("model.safetensors is damaged"); }

TEST_P(DistributedFailure, ARankThrows) {
  expect_clean_end({2, throw_input_error, 2, "rank 2: model.safetensors is damaged"});
}

MARK(unsanitized);
TEST_P(DistributedFailure, ARankIsKilled) {
  expect_clean_end({1, [] { std::raise(SIGKILL); }, 1, "rank 1 died of signal 9"});
}

TEST_P(DistributedFailure, ARankIsStuck) {
  launch_ = with_timeout(short_timeout);
  expect_clean_end({2, [] { pause(); }, 1, "rank 2 has neither computed nor waited"});
}

MARK(long_tier);
TEST_P(DistributedFailure, LongWorkIsNoHang) {
  on_ranks(with_timeout(short_timeout), [](Communicator& world, Device& device) {
    sum_something(world, device);
    for (const Stopwatch work; world.rank() == 1 && work.seconds() < short_timeout + 0.7;) {
    }
    sum_something(world, device);
  });
}

// These failures do not depend on the device, so they run only on the CPU.
using DistributedFailureOnHost = DistributedFailure;
INSTANTIATE_TEST_SUITE_P(, DistributedFailureOnHost, testing::Values("cpu"),
                         [](const auto& named) { return named.param; });

TEST_P(DistributedFailureOnHost, EveryRankThrows) {
  expect_clean_end({-1, throw_input_error, 2, ": model.safetensors is damaged"});
}

TEST_P(DistributedFailureOnHost, ARankIsStopped) {
  launch_ = with_timeout(short_timeout);
  expect_clean_end({0, [] { std::raise(SIGSTOP); }, 1, "rank 0 has "});
}

MARK(unsanitized);
TEST_P(DistributedFailureOnHost, Rank0IsKilledWhileItWrites) {
  constexpr const char* variable = "UPSLOPE_TEST_OUTPUT_FOLDER";
  const Scratch folder;
  setenv(variable, folder.path().c_str(), 0);
  const auto write_and_die = [&] {
    PendingFile file(fs::path(environment(variable)) / "clip.mp4");
    file.write("half");
    const Subprocess encoder({"sleep", "60"});
    say(fmt::format("process {}", encoder.id()));
    std::raise(SIGKILL);
  };
  expect_clean_end({0, write_and_die, 1, "rank 0 died of signal 9", false});
  unsetenv(variable);
  EXPECT_EQ(folder.names(), std::vector<std::string>());
}

TEST_P(DistributedFailureOnHost, RanksWaitForEachOther) {
  const auto outcome = outcome_on_ranks(with_timeout(short_timeout), [](Communicator& world, Device& device) {
    world.exchange({}, {{zeros({{1}, DType::f32}, device), (world.rank() + 1) % world.size()}}).wait();
  });
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(contains_all(outcome.errors, {"waited for each other"}));
}

TEST_P(DistributedFailureOnHost, RanksDisagreeOnASize) {
  const auto outcome = outcome_on_ranks({2}, [](Communicator& world, Device& device) {
    world.broadcast(zeros({{4 + world.rank()}, DType::f32}, device), 0).wait();
  });
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(contains_all(outcome.errors, {"rank 1: rank 0 sent fewer than the 20 bytes"}));
}

constexpr std::string_view launcher_was_killed = "upslope: error: the ranks' launcher was killed\n";

// Open MPI aborts a rank that polls it a second or more after its launcher has gone.
MARK(long_tier);
TEST_P(DistributedFailureOnHost, Rank0HasTimeToSaveAfterItsLauncherIsKilled) {
  const auto outcome = outcome_on_ranks({2}, [](Communicator& world, Device& device) {
    sum_something(world, device);
    if (world.rank() == 0) kill(getppid(), SIGKILL);
    std::this_thread::sleep_for(std::chrono::seconds(2));
    say("saved");
    sum_something(world, device);
  });
  EXPECT_TRUE(contains_all(outcome.output, {"saved"}));
  EXPECT_EQ(outcome.errors, launcher_was_killed);
}

/// Enters Open MPI and never returns, as happens when a peer is killed while it writes to a queue in shared memory.
void hang_in_mpi(int peer) {
  std::signal(SIGSEGV, [](int /*signal*/) {
    while (true) pause();
  });
  const void* unreadable = mmap(nullptr, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  join_launched().send({static_cast<const std::byte*>(unreadable), 1}, peer, 0);
}

MARK(long_tier);
TEST_P(DistributedFailureOnHost, Rank0EndsWithItsLauncherThoughMpiHangs) {
  const auto outcome = outcome_on_ranks({2}, [](Communicator& world, Device& device) {
    sum_something(world, device);
    if (world.rank() == 1) {
      std::this_thread::sleep_for(std::chrono::milliseconds(300));
      kill(getppid(), SIGKILL);
    }
    hang_in_mpi(1 - world.rank());
  });
  EXPECT_EQ(outcome.errors, launcher_was_killed);
}

MARK(long_tier);
TEST_P(DistributedFailureOnHost, TheTimeoutHoldsThoughMpiHangs) {
  const auto outcome = outcome_on_ranks(with_timeout(short_timeout), [](Communicator& world, Device& device) {
    sum_something(world, device);
    hang_in_mpi((world.rank() + 1) % world.size());
  });
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(contains_all(outcome.errors, {"upslope: error: rank ", "for longer than --timeout"}));
}

using SlowDistributedFailure = DistributedFailure;
MARK_SUITE(SlowDistributedFailure, heavy_tier);
INSTANTIATE_TEST_SUITE_P(, SlowDistributedFailure, testing::Values("cpu"),
                         [](const auto& named) { return named.param; });

TEST_P(SlowDistributedFailure, Rank0CannotUnwind) {
  launch_ = with_timeout(short_timeout);
  expect_clean_end({0, [] { pause(); }, 1, "rank 0 has neither computed nor waited", false});
}

}  // namespace
}  // namespace upslope::test
