#pragma once

// The ratios that MagCache's authors measured on Wan, with the settings that they recommend (Ma et al. 2025,
// github.com/Zehong-Ma/MagCache).

#include "upslope/models/magcache_table.h"

namespace upslope::wan {

MagCacheTable magcache_t2v_1_3b();
MagCacheTable magcache_t2v_14b();
MagCacheTable magcache_i2v_480p();
MagCacheTable magcache_i2v_720p();
MagCacheTable magcache_vace_1_3b();
MagCacheTable magcache_t2v_a14b();
MagCacheTable magcache_i2v_a14b();
MagCacheTable magcache_ti2v_from_text();
MagCacheTable magcache_ti2v_from_image();

}  // namespace upslope::wan
