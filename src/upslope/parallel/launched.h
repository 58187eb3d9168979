#pragma once

// What a launcher tells its ranks through their environment.

namespace upslope {

/// The size of the job that this process is a rank of, under mpirun, srun or run_ranks; else 0. An InputError under a
/// launcher whose ranks cannot be joined.
int launched_ranks();

/// 0 outside a job.
int launched_rank();

}  // namespace upslope
