#pragma once

// What Ctrl-C, SIGTERM and SIGHUP do.

namespace upslope::cli {

/// Makes them interrupt the next op. The same signal again, a second or more later, ends the program at once.
void handle_signals();

/// Ends the program by the signal that interrupted it, if one did. That also stops a shell loop around the program.
void end_by_stop_signal();

/// Lets a run end between two steps instead, with a checkpoint. A later Ctrl-C still ends the program at once. A later
/// SIGTERM or SIGHUP does not, since a rank may get one from a scheduler or a terminal and another from its launcher or
/// shell.
void defer_stop_signals();

bool stop_requested();

/// Ends the program as the deferred signal would have.
[[noreturn]] void exit_on_signal();

}  // namespace upslope::cli
