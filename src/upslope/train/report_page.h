#pragma once

// report.html: a run's curves and samples in one file, which needs no other file, no network and no script.

#include <filesystem>
#include <string>
#include <vector>

#include "upslope/io/json.h"

namespace upslope::train {

struct PageHeading {
  std::string title;
  std::string model;
  std::vector<std::string> prompts;  // The samples are of these.
};

/// Throws an InputError if the folder has a file of the page's name that a run did not write.
void require_own_page(const std::filesystem::path& folder);

/// Writes the page from the folder's log and samples.
void write_report_page(const std::filesystem::path& folder, const PageHeading& heading, const Json& recipe);

}  // namespace upslope::train
