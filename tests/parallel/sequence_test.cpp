#include "upslope/parallel/sequence.h"

#include <gtest/gtest.h>

namespace upslope::test {
namespace {

TEST(SequenceLayout, SharesTheSameLatentsWhateverThePromptsLength) {
  for (const bool text_is_first : {true, false}) {
    const auto with_text = [&](int64_t length) {
      SequenceLayout layout{{{"image", 5, 4}, {"reference", 2}}};
      layout.segments.insert(text_is_first ? layout.segments.begin() : layout.segments.end(), Segment::text(length));
      return layout;
    };
    const SequenceLayout brief = with_text(1);
    const SequenceLayout wordy = with_text(30);
    for (const int ranks : {1, 2, 3, 9}) {
      int64_t end = 0;
      for (int shard = 0; shard < 2 * ranks; ++shard) {
        const Range own = wordy.share(shard / 2, ranks, shard % 2, 2);
        EXPECT_EQ(own.first, end);
        end = own.end();
        EXPECT_EQ(own.within(wordy.of("image")), brief.share(shard / 2, ranks, shard % 2, 2).within(brief.of("image")));
      }
      EXPECT_EQ(end, 37);
    }
  }
}

}  // namespace
}  // namespace upslope::test
