#pragma once

#include "upslope/core/cross_check.h"
#include "upslope/io/json.h"

namespace upslope::cli {

/// Prints the result of --json as one line of standard output. Print nothing on standard error after it: mpirun moves
/// the part of a line that it has read so far to whichever stream it hears from next.
void print_report(const Json& report);

/// Prints each text as a line of standard output.
void print_lines(const std::vector<std::string>& lines);

/// Why a call failed its check, as a sentence.
std::string verdict(const CrossCheck::Row& row);

/// Throws where standard output is full or closed.
void flush_output();

}  // namespace upslope::cli
