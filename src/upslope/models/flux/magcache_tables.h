#pragma once

// The ratios that MagCache's authors measured on FLUX.1, with the settings that they recommend (Ma et al. 2025,
// github.com/Zehong-Ma/MagCache).

#include "upslope/models/magcache_table.h"

namespace upslope::flux {

MagCacheTable magcache_dev();
MagCacheTable magcache_kontext();

}  // namespace upslope::flux
