// Built once for each format, whose first bytes are MAGIC.

#include "support/reading.h"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  const std::string_view bytes(data, size);
  if (!bytes.starts_with(MAGIC)) return -1;
  upslope::test::reads_whole(bytes);
  return 0;
}
