#pragma once

#include <algorithm>
#include <cctype>

#include "upslope/io/layouts/checkpoint_tables.h"

namespace upslope {

/// The licence of the model with this name on a hub, or null if it is not known to restrict commercial use.
inline const RestrictedLicence* find_licence(const std::string& name, const KnownFamilies& families) {
  const auto is_same_letter = [](unsigned char a, unsigned char b) { return std::tolower(a) == std::tolower(b); };
  for (const KnownFamily& family : families) {
    for (const RestrictedLicence& licence : family.tables.licences) {
      if (!std::ranges::search(name, licence.repository, is_same_letter).empty()) return &licence;
    }
  }
  return nullptr;
}

}  // namespace upslope
