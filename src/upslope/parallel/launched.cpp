#include "upslope/parallel/launched.h"

#include <charconv>

#include "upslope/core/environment.h"
#include "upslope/core/error.h"
#include "upslope/parallel/launcher_line.h"

namespace upslope {
namespace {

int number_in(const char* variable) {
  const std::string_view text = environment(variable);
  int number = 0;
  std::from_chars(text.data(), text.data() + text.size(), number);
  return number;
}

/// A batch script has SLURM_NTASKS too, though it is one process.
int tasks_of_srun() { return number_in("SLURM_STEP_NUM_TASKS"); }

}  // namespace

int launched_ranks() {
  // Batch scripts wrap torchrun in srun, so it is looked for first.
  const int copies = number_in("WORLD_SIZE");
  require_input(
      copies <= 1 || !environment(launcher_line_variable).empty(),
      "WORLD_SIZE is {0}, as under torchrun, whose copies of this program cannot find each other. Run "
      "`upslope generate ... --num_devices {0}` without torchrun, or `mpirun -n {0} upslope generate ...` for "
      "several hosts",
      copies);
  if (const int ranks = number_in("OMPI_COMM_WORLD_SIZE"); ranks > 0) return ranks;
  const int tasks = std::max(tasks_of_srun(), number_in("PMI_SIZE"));
  if (tasks <= 1) return 0;  // such as the shell of `srun --pty`, from which ranks can be started
  require_input(!environment("PMIX_RANK").empty(),
                "the launcher of these {} ranks offers no PMIx. Use `srun --mpi=pmix`, or Open MPI's mpirun", tasks);
  return tasks;
}

int launched_rank() {
  for (const char* variable : {"OMPI_COMM_WORLD_RANK", "PMIX_RANK"}) {
    if (!environment(variable).empty()) return number_in(variable);
  }
  return tasks_of_srun() > 1 ? number_in("SLURM_PROCID") : number_in("PMI_RANK");
}

}  // namespace upslope
