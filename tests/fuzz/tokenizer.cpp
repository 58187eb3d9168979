// Writes each input to FOLDER, since tokenizers are read from files.

#include "support/tokenizing.h"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  std::filesystem::create_directories(FOLDER);
  upslope::test::tokenizes({data, size}, FOLDER);
  return 0;
}
