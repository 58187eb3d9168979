#include "upslope/train/data/buckets.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

namespace upslope::test {
namespace {

constexpr Geometry video_geometry{16, 8, 4, 2, 1024, 12, 128};

TEST(Buckets, CropLittleAndKeepTheArea) {
  std::mt19937 generator(1);
  std::uniform_int_distribution<int64_t> side(1000, 4000);
  for (const int64_t resolution : {512, 1024, 1328}) {
    const train::Buckets buckets{resolution, 1, 1, 16, video_geometry};
    for (int i = 0; i < 500; ++i) {
      const ImageSize shape{side(generator), side(generator)};
      const ImageSize size = buckets.size_for(shape);
      const double stretch =
          static_cast<double>(size.width * shape.height) / static_cast<double>(size.height * shape.width);
      EXPECT_EQ(size, size.rounded_down(16));
      EXPECT_NEAR(stretch, 1, 0.05);
      EXPECT_NEAR(static_cast<double>(size.width * size.height) / std::pow(resolution, 2), 1, 0.05);
    }
  }
  const ImageSize strip = train::Buckets{1024, 1, 1, 16, video_geometry}.size_for({1, 100'000});
  EXPECT_EQ(strip, (ImageSize{16, 16 * video_geometry.most_patches}));
}

TEST(Buckets, WindowsCoverAClip) {
  const train::Buckets buckets{512, 33, 1000, 16, video_geometry};
  for (int64_t frames = 1; frames < 400; ++frames) {
    std::vector<bool> is_used(static_cast<size_t>(frames));
    for (const ClipFit& window : buckets.windows_of({512, 512, frames})) {
      ASSERT_LE(window.first_frame + window.frames, frames);
      EXPECT_TRUE(window.frames % 4 == 1 && window.frames <= 33);
      std::fill_n(is_used.begin() + window.first_frame, window.frames, true);
    }
    EXPECT_LE(std::ranges::count(is_used, false), frames < 33 ? 3 : 8) << frames;
  }
}

}  // namespace
}  // namespace upslope::test
