#pragma once

#include "upslope/io/hub/hub.h"
#include "upslope/io/hub/repository.h"

namespace upslope {

/// Puts these files in the revision's folder, once it is known that they fit. Each appears whole and checked, or not at
/// all. A cut download is resumed, and one that another process is making is waited for.
void download(const HubClient& client, const Revision& revision, const std::set<std::string>& names,
              const DownloadProgress& progress);

}  // namespace upslope
