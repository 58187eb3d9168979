#pragma once

// Lets a run end between two steps, with a checkpoint, when it is told to stop.

namespace upslope::cli {

/// A second Ctrl-C still ends the program at once. A second SIGTERM or SIGHUP does not, since a rank may get one from a
/// scheduler or a terminal and another from its launcher or shell.
void defer_stop_signals();

bool stop_requested();

/// Ends the program as the deferred signal would have.
[[noreturn]] void exit_on_signal();

}  // namespace upslope::cli
