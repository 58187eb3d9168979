#include "support/ranks.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <array>
#include <csignal>

#include "support/files.h"
#include "upslope/core/environment.h"
#include "upslope/core/error.h"
#include "upslope/core/platform.h"
#include "upslope/distributed/launched.h"
#include "upslope/distributed/launcher.h"
#include "upslope/distributed/world.h"

namespace upslope::test {
namespace {

/// A test may launch ranks several times. This variable tells the launcher and the ranks which launch is theirs.
constexpr const char* launch_variable = "UPSLOPE_TEST_LAUNCH";

std::string test_name() {
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  return fmt::format("{}.{}", test.test_suite_name(), test.name());
}

std::string next_launch() {
  static std::string test;
  static int launches = 0;
  // Under --gtest_repeat a test keeps its name, so its start time tells the runs apart.
  const auto started = testing::UnitTest::GetInstance()->current_test_info()->result()->start_timestamp();
  const std::string run = fmt::format("{} {}", test_name(), started);
  if (run != std::exchange(test, run)) launches = 0;
  return std::to_string(launches++);
}

std::vector<std::string> test_command() {
  return {std::filesystem::read_symlink("/proc/self/exe"), "--gtest_filter=" + test_name(), "--gtest_brief=1"};
}

[[noreturn]] void end_process(int status) {
  std::fflush(stdout);
  std::_Exit(status);
}

[[noreturn]] void be_launcher(const Launch& launch) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const ExitStatus ending = run_ranks(launch.ranks, test_command(), launch.timeout);
  ending.print();
  shut_down_platforms();
  std::exit(ending.status);
}

Transport transport_of(const Launch& launch) {
  if (launch.transport == "auto") return Transport::automatic;
  return launch.transport == "device" ? Transport::device : Transport::host;
}

/// NCCL refuses two ranks on one card, unless it takes them for two hosts.
void pose_as_a_host_of_its_own() {
  setenv("NCCL_HOSTID", fmt::format("rank-{}", launched_rank()).c_str(), 0);
  setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  setenv("NCCL_IB_DISABLE", "1", 0);
}

[[noreturn]] void be_rank(const Launch& launch, const RankBody& body) {
  const testing::TestResult& result = *testing::UnitTest::GetInstance()->current_test_info()->result();
  const int earlier_results = result.total_part_count();
  World world(launch.timeout, end_process);
  try {
    const DeviceAssignment assignment = world.assign_device(launch.platform);
    if (!assignment.one_device_per_rank) pose_as_a_host_of_its_own();
    Device& device = open_device(assignment.device(), {.threads = assignment.threads});
    body(*world.connect(assignment, device, transport_of(launch)), device);
    for (int i = earlier_results; i < result.total_part_count(); ++i) {
      require<Error>(!result.GetTestPartResult(i).failed(), "an expectation failed");
    }
    world.finish();
    shut_down_platforms();
  } catch (const std::exception& error) {
    world.fail(ExitStatus::of(error));
  }
  std::exit(0);
}

/// Runs a launcher, and also waits for any rank that outlives it. Each process holds a pipe open until it ends.
Subprocess::Outcome run_job(const std::vector<std::string>& command) {
  std::array<int, 2> ends{};
  EXPECT_EQ(pipe(ends.data()), 0);
  const Descriptor watched(ends[0]);
  Subprocess launcher(command);
  close(ends[1]);
  siginfo_t ending{};
  waitid(P_PID, static_cast<id_t>(launcher.id()), &ending, WEXITED | WNOWAIT);
  pollfd state{.fd = watched.number(), .events = POLLIN, .revents = 0};
  EXPECT_EQ(poll(&state, 1, 10'000), 1) << "a process is left";
  kill(-launcher.id(), SIGKILL);
  return launcher.finish();
}

}  // namespace

std::filesystem::path mpirun() { return install_root() / "libexec/upslope/mpirun"; }

std::vector<std::string> under_mpirun(int ranks, std::vector<std::string> command) {
  command.insert(command.begin(), {mpirun(), "--allow-run-as-root", "--oversubscribe", "-n", std::to_string(ranks),
                                   "--mca", "pml", "ob1", "--mca", "btl", "self,sm"});
  return command;
}

std::string obstacle_to(const Launch& launch) {
  if (!std::filesystem::exists(install_root() / "lib/libupslope_links.so")) return "this build has no MPI";
  if (launch.by_mpirun && !std::filesystem::exists(mpirun())) return "there is no mpirun";
  default_to_the_emulator();
  try {
    const bool is_short_of_cards = count_devices(launch.platform) < launch.ranks;
    return is_short_of_cards && launch.platform == "npu" && launch.transport == "device"
               ? "HCCL needs a card for each rank"
               : "";
  } catch (const InputError& error) {
    EXPECT_NE(environment("UPSLOPE_TEST_REQUIRE"), launch.platform) << error.what();
    return error.what();
  }
}

Subprocess::Outcome outcome_on_ranks(const Launch& launch, const RankBody& body) {
  const std::string number = next_launch();
  if (environment(launch_variable) == number) {
    if (environment(launcher_socket_variable).empty() && !launch.by_mpirun) be_launcher(launch);
    be_rank(launch, body);
  }
  if (!environment(launch_variable).empty()) return {};  // this process belongs to a later launch

  const Scratch temporary;  // the ranks exit in mid-test, so this process removes their files
  std::vector<std::string> command = launch.by_mpirun ? under_mpirun(launch.ranks, test_command()) : test_command();
  command.insert(command.begin(), {"env", "-u", "GTEST_TOTAL_SHARDS", "-u", "GTEST_SHARD_INDEX", "-u", "GTEST_OUTPUT",
                                   fmt::format("{}={}", launch_variable, number), "OMP_WAIT_POLICY=passive",
                                   "TMPDIR=" + temporary.path().string()});
  return run_job(command);
}

void on_ranks(const Launch& launch, const RankBody& body) {
  if (const std::string obstacle = obstacle_to(launch); !obstacle.empty()) GTEST_SKIP() << obstacle;
  const Subprocess::Outcome outcome = outcome_on_ranks(launch, body);
  EXPECT_EQ(outcome.status, 0) << launch.ranks << " ranks on " << launch.platform << ":\n"
                               << outcome.output << outcome.errors;
}

}  // namespace upslope::test
