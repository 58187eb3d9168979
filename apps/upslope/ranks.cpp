#include "ranks.h"

#include <algorithm>
#include <csignal>
#include <fstream>

#include "upslope/core/environment.h"
#include "upslope/core/error.h"
#include "upslope/core/platform.h"
#include "upslope/distributed/launcher.h"
#include "upslope/distributed/world.h"

namespace upslope::cli {
namespace {

World* world = nullptr;  // The world is never destroyed, since its watchdog must outlive a failed main thread.

/// Skips static destructors: they would run while the watchdog does, and a driver's may wait for a rank that has gone.
[[noreturn]] void end_process(int status) { std::_Exit(status); }

double read_timeout(const Arguments& arguments) {
  const double seconds = arguments.number("timeout", 600);
  require_input(seconds >= 1 && seconds <= 1e7, "--timeout {} is out of range. Give seconds from 1 to 10000000",
                seconds);
  return seconds;
}

Transport read_transport(const Arguments& arguments) {
  const std::string name = arguments.choice("transport", {"auto", "device", "host"});
  if (name == "auto") return Transport::automatic;
  return name == "device" ? Transport::device : Transport::host;
}

void require_cards(int count, const Arguments& arguments) {
  const std::string device = arguments.text("device", "auto");
  const int cards = count_devices(device);
  const std::string platform = device == "auto" ? best_platform() : device.substr(0, device.find(':'));
  if (platform == "cpu" || read_transport(arguments) == Transport::host) return;
  require_input(count == 1 || !device_index(device),
                "--device {} is one card, but there are {} ranks. Give --device {}, or --transport host to share it",
                device, count, platform);
  require_input(
      count <= cards,
      "{0} ranks need {0} {1} devices, but this host has {2}. Give --num_devices {2} or degrees that multiply "
      "to it, use mpirun for several hosts, or give --transport host to share cards",
      count, platform, cards);
}

std::vector<std::string> own_command_line() {
  std::ifstream file("/proc/self/cmdline");
  std::vector<std::string> words;
  for (std::string word; std::getline(file, word, '\0');) words.push_back(word);
  return words;
}

}  // namespace

Flags rank_flags() {
  return in_group(groups::parallel,
                  {{"transport", "auto|device|host",
                    "How ranks exchange tensors: device (NCCL or HCCL), host (MPI), or auto, the default"},
                   {"timeout", "SECONDS", "How long a rank may hang before the job is ended; 600 by default"}});
}

void start_ranks(int count, const Arguments& arguments, bool (*wants_stop)()) {
  require_cards(count, arguments);
  // OpenMP reads this as it loads, so the ranks cannot choose it for themselves.
  if (count * arguments.whole("threads", 1, 1, 1024) > usable_cores()) setenv("OMP_WAIT_POLICY", "passive", 0);
  const ExitStatus ending = run_ranks(count, own_command_line(), read_timeout(arguments), wants_stop);
  ending.print();
  shut_down_platforms();
  std::exit(ending.status);
}

Ranks join_ranks(const Arguments& arguments) {
  if (world == nullptr) return {read_placement(arguments), std::make_unique<LocalCommunicator>(), 1};
  const DeviceAssignment assignment = world->assign_device(arguments.text("device", "auto"));
  std::map<std::string, std::vector<std::string>> assigned{{"device", {assignment.device()}}};
  if (environment("OMP_NUM_THREADS").empty())
    assigned["threads"] = {std::to_string(std::min(assignment.threads, 1024))};
  for (const char* flag : {"threads", "dtype"}) {
    if (arguments.has(flag)) assigned[flag] = arguments.list(flag);
  }
  const Placement placement = read_placement(Arguments(std::move(assigned)));
  return {placement, world->connect(assignment, *placement.device, read_transport(arguments)),
          assignment.ranks_on_device};
}

HostCommunicator* job_hosts() { return world == nullptr ? nullptr : &world->hosts(); }

void enter_job(const Command& command, const Arguments& arguments) {
  if (!has_flag(command.flags, "transport")) return;
  read_transport(arguments);
  const double timeout = read_timeout(arguments);
  if (launched_ranks() > 1) world = new World(timeout, end_process);
}

void leave_job() {
  if (world != nullptr) world->finish();
}

void fail_job(const ExitStatus& ending) {
  if (world != nullptr) world->fail(ending);
  if (LauncherSocket::inherited().tell(ending.on_rank(launched_rank()))) end_process(ending.status);
  if (launched_rank() == 0) return;
  // An error before the ranks connect happens on all of them. The other ranks wait, so that rank 0 reports it and the
  // launcher ends them.
  std::this_thread::sleep_for(std::chrono::seconds(3));
  ending.on_rank(launched_rank()).print();
  end_process(ending.status);
}

}  // namespace upslope::cli
