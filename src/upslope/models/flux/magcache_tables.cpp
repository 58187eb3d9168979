#include "upslope/models/flux/magcache_tables.h"

namespace upslope::flux {

MagCacheTable magcache_dev() {
  return {.ratios = {1.0F,     1.21094F, 1.11719F, 1.07812F, 1.0625F,  1.03906F, 1.03125F, 1.03906F, 1.02344F, 1.03125F,
                     1.02344F, 0.98047F, 1.01562F, 1.00781F, 1.0F,     1.00781F, 1.0F,     1.00781F, 1.0F,     1.0F,
                     0.99609F, 0.99609F, 0.98047F, 0.98828F, 0.96484F, 0.95703F, 0.93359F, 0.89062F},
          .threshold = 0.24,
          .max_skip_steps = 5,
          .retention_ratio = 0.1,
          .computed_entry = 11};
}

MagCacheTable magcache_kontext() {
  return {.ratios = {1.0F,     1.19531F, 1.07812F, 1.02344F, 1.03125F, 1.00781F, 1.02344F, 1.01562F, 1.01562F, 1.0F,
                     1.01562F, 1.0F,     1.00781F, 1.0F,     1.00781F, 1.0F,     1.00781F, 0.99609F, 1.01562F, 0.99219F,
                     1.0F,     0.99219F, 0.98438F, 0.99609F, 0.96484F, 0.96094F, 0.9375F,  0.93359F},
          .threshold = 0.05,
          .max_skip_steps = 4,
          .computed_entry = 11};
}

}  // namespace upslope::flux
