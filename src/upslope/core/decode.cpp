#include "upslope/core/decode.h"

namespace upslope::decode {

void run(Encoding encoding, const uint8_t* bytes, int64_t count, float* results) {
  with_encoding(encoding, [&]<Encoding E>() {
    constexpr int together = 16;
    int64_t i = 0;
    for (; i + together <= count; i += together) values<E, together>(bytes, i, results + i);
    for (; i < count; ++i) values<E, 1>(bytes, i, results + i);
  });
}

}  // namespace upslope::decode
