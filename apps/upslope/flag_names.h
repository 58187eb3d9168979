#pragma once

// The other names by which users ask for a flag. Commands see only --output, and never -o.

#include "upslope/options/arguments.h"

namespace upslope::cli {

/// The second name of each flag that has one.
using Spellings = std::map<std::string, std::string>;

/// Returns the name as it is typed: one letter has one dash, and any other name has two.
std::string dashed(const std::string& name);

/// Returns the flags, each followed by its second name if it has one.
Flags with_short_names(const Flags& flags);

/// Moves the values of second names to their flags, and returns each such flag's second name. Throws an OptionError if
/// both names have values, and these differ.
Spellings expand_short_names(Arguments::Values& values);

/// Returns the flag among `flags` that a user who gave the unknown `name` most likely wants, or an empty string.
std::string flag_meant_by(const std::string& name, const Flags& flags);

}  // namespace upslope::cli
