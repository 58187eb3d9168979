#include "support/ranks.h"

#include <algorithm>
#include <csignal>
#include <sstream>

#include "cli/program.h"
#include "upslope/io/json.h"

namespace upslope::test {
namespace {

MARK_FILE(distributed);

Words selftest(const Words& flags) { return Words{"selftest", "--quick", "--device", "cpu"} + flags; }

std::string emulator() { return "ASCEND_HOME_PATH=" + (install_root() / "cann_emulator").string(); }

std::vector<pid_t> ranks_of(const Subprocess& launcher) {
  std::istringstream children(read_file(fmt::format("/proc/{0}/task/{0}/children", launcher.id())));
  return {std::istream_iterator<pid_t>(children), {}};
}

class DistributedProgram : public Program {
 protected:
  void SetUp() override {
    if (const std::string obstacle = obstacle_to({2}); !obstacle.empty()) GTEST_SKIP() << obstacle;
  }

  /// Sends the launcher a signal in the middle of a job, and checks that every rank exits.
  Subprocess::Outcome signalled(int signal, bool whole_group) const {
    Subprocess launcher(command({"selftest", "--device", "cpu", "--num_devices", "3"}));
    EXPECT_TRUE(comes_true([&] { return !launcher.errors_so_far().empty(); }, 60));
    const std::vector<pid_t> ranks = ranks_of(launcher);
    EXPECT_EQ(ranks.size(), 3);
    kill(whole_group ? -launcher.id() : launcher.id(), signal);
    // An orphan stays a zombie, with no command line, until something reaps it.
    const auto is_gone = [](pid_t id) { return read_file(fmt::format("/proc/{}/cmdline", id)).empty(); };
    EXPECT_TRUE(comes_true([&] { return std::ranges::all_of(ranks, is_gone); }, 10));
    return launcher.finish();
  }
};

std::string after_first_line(const std::string& text) { return text.substr(text.find('\n') + 1); }

MARK(unsanitized);
TEST_F(DistributedProgram, SelftestChecksEveryCollective) {
  const auto outcome = run(selftest({"--device", "npu", "--num_devices", "3", "--json"}), {emulator()});
  ASSERT_EQ(outcome.status, 0) << outcome.errors;
  EXPECT_EQ(std::ranges::count(outcome.errors, '\n'), 2) << "only rank 0 is heard:\n" << outcome.errors;
  const Json report = Json::parse(outcome.output);
  EXPECT_EQ(report["ranks"], 3);
  EXPECT_EQ(report["calls"].size(), 6 * 3);
}

TEST_F(DistributedProgram, RanksShareACardThroughTheHost) {
  const auto outcome = run(selftest({"--device", "npu", "--num_devices", "2", "--transport", "host"}),
                           {emulator(), "CANN_EMULATOR_DEVICES=1"});
  EXPECT_EQ(outcome.status, 0) << outcome.errors;
}

TEST_F(DistributedProgram, RefusesWhatCannotRun) {
  const auto expect_refusal = [&](const Words& flags, const Words& variables, const Words& parts) {
    const auto outcome = run(selftest(flags), variables);
    EXPECT_EQ(outcome.status, 2);
    EXPECT_TRUE(contains_all(outcome.errors, parts));
  };
  expect_refusal({"--device", "npu", "--num_devices", "17"}, {emulator()}, {"17 ranks", "has 16", "--transport host"});
  expect_refusal({"--device", "npu:1", "--num_devices", "2"}, {emulator()}, {"npu:1 is one card"});
  expect_refusal({"--transport", "ucx"}, {}, {"--transport 'ucx'", "auto, device, host"});
  expect_refusal({"--timeout", "0"}, {}, {"--timeout 0"});
  expect_refusal({}, {"WORLD_SIZE=4", "RANK=0"}, {"torchrun", "--num_devices 4"});
  expect_refusal({}, {"SLURM_STEP_NUM_TASKS=4", "SLURM_PROCID=0"}, {"srun --mpi=pmix"});
}

TEST_F(DistributedProgram, CtrlCStopsEveryRank) {
  const auto outcome = signalled(SIGINT, true);
  EXPECT_EQ(outcome.status, 128 + SIGINT);
  EXPECT_EQ(after_first_line(outcome.errors), "upslope: interrupted\n");
}

TEST_F(DistributedProgram, RanksExitWithTheirLauncher) {
  EXPECT_EQ(after_first_line(signalled(SIGKILL, false).errors), "upslope: error: the ranks' launcher was killed\n");
}

TEST_F(DistributedProgram, LatentsSurviveARankThatDiesInDecoding) {
  Subprocess launcher(command(quick({"--prompt", "x", "--use_cfg_parallel", "--num_frames", "401", "--height", "64",
                                     "--width", "64", "--num_inference_steps", "1", "--output", "a.safetensors"})));
  ASSERT_TRUE(comes_true([&] { return launcher.errors_so_far().find("decode") != std::string::npos; }, 120));
  kill(ranks_of(launcher).at(1), SIGKILL);
  const auto outcome = launcher.finish();
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(contains_all(outcome.errors, {"latents are saved", "rank 1 died"}));
  ASSERT_EQ(here_.names().size(), 1);
  EXPECT_TRUE(here_.names()[0].ends_with(".latents.safetensors"));
}

// Output after the report could make mpirun move the report's first part to standard error.
TEST_F(DistributedProgram, NothingIsSaidAfterTheReport) {
  for (const Words& job : {selftest({"--num_devices", "2"}), quick({"--prompt", "x", "--use_cfg_parallel"})}) {
    const std::string both = Subprocess(Words{"sh", "-c", R"("$@" --json 2>&1)", "sh"} + command(job)).finish().output;
    ASSERT_NE(both.find("\n{"), std::string::npos) << both;
    EXPECT_TRUE(Json::accept(both.substr(both.find("\n{")))) << both;
  }
}

TEST_F(DistributedProgram, JoinsMpirunAndFailsThereWithOneMessage) {
  if (!fs::exists(mpirun())) GTEST_SKIP() << "there is no mpirun";
  const auto passed = Subprocess(under_mpirun(3, command(selftest({"--json"})))).finish();
  ASSERT_EQ(passed.status, 0) << passed.errors;
  ASSERT_TRUE(Json::accept(passed.output)) << passed.output << passed.errors;
  EXPECT_EQ(Json::parse(passed.output)["ranks"], 3);

  const auto failed = Subprocess(under_mpirun(3, command(selftest({"--num_devices", "2"})))).finish();
  EXPECT_EQ(failed.status, 2);
  EXPECT_TRUE(contains_all(failed.errors, {"upslope: error: rank ", "the 3 ranks that were launched"}));
  EXPECT_EQ(failed.errors.find("upslope: "), failed.errors.rfind("upslope: ")) << failed.errors;
}

// This script simulates two hosts with network namespaces, which end with it. $0 is mpirun, and the rest is the job.
constexpr std::string_view on_two_hosts = R"sh(
set -e
unshare --net --uts sleep 600 &
far=$!
while [ "$(readlink /proc/$far/ns/net)" = "$(readlink /proc/self/ns/net)" ]; do sleep 0.05; done
ip link add near type veth peer name far netns $far
there="nsenter --target $far --net --uts"
bring_up='hostname $0 && ip link set lo up && ip address add $1/24 dev $0 && ip link set $0 up'
sh -c "$bring_up" near 10.0.0.1
$there sh -c "$bring_up" far 10.0.0.2
printf '#!/bin/sh\nshift\nexec %s sh -c "$*"\n' "$there" >remote-shell
chmod +x remote-shell
"$0" --allow-run-as-root --prtemca plm_ssh_agent "$PWD/remote-shell" --host 10.0.0.1:2,10.0.0.2:2 --bind-to none \
  --mca pml ob1 --mca btl self,sm,tcp "$@"
awk '$1 == "near:" { print $2 }' /proc/net/dev >bytes-received
)sh";

using SlowDistributedProgram = DistributedProgram;
MARK_SUITE(SlowDistributedProgram, heavy_tier);

TEST_F(SlowDistributedProgram, RunsAcrossTwoNetworkNamespaces) {
  if (!fs::exists(mpirun())) GTEST_SKIP() << "there is no mpirun";
  const Words isolated{"env",   "-C",    here_.path(), "unshare",      "--map-root-user",
                       "--net", "--uts", "--pid",      "--kill-child", "--mount-proc",
                       "sh",    "-c"};
  if (const auto trial = Subprocess(isolated + Words{"ip link add near type veth peer name far"}).finish();
      trial.status != 0) {
    GTEST_SKIP() << "namespaces and veth links cannot be made here: " << trial.errors;
  }
  const auto run_on_both = [&](const Words& job) {
    return Subprocess(isolated + Words{std::string(on_two_hosts), fs::canonical(mpirun())} + command(job)).finish();
  };
  const auto checked = run_on_both({"selftest", "--device", "cpu", "--timeout", "60"});
  ASSERT_EQ(checked.status, 0) << checked.errors;
  EXPECT_GT(std::stoll(read_file(here_ / "bytes-received")), 100 << 20) << "the tensors must cross the link";

  const auto shared = run_on_both(quick({"--prompt", "x", "--ulysses_degree", "2", "--ring_degree", "2", "--output",
                                         "four.safetensors", "--timeout", "60"}));
  ASSERT_EQ(shared.status, 0) << shared.errors;
  ASSERT_EQ(run(quick({"--prompt", "x", "--output", "one.safetensors"})).status, 0);
  EXPECT_LT(relative_error(tensor_in("four.safetensors", "video"), tensor_in("one.safetensors", "video")), 1e-4);
}

}  // namespace
}  // namespace upslope::test
