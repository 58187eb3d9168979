#pragma once

// The ratios that MagCache's authors measured on Qwen-Image, with the settings that they recommend (Ma et al. 2025,
// github.com/Zehong-Ma/MagCache).

#include "upslope/models/magcache_table.h"

namespace upslope::qwen_image {

MagCacheTable magcache_text_to_image();
MagCacheTable magcache_edit();

}  // namespace upslope::qwen_image
