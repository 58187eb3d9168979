#include "upslope/io/checkpoint.h"

#include <bit>
#include <random>

#include "support/device_test.h"
#include "support/files.h"
#include "upslope/core/platform.h"
#include "upslope/io/safetensors.h"

namespace upslope::test {
namespace {

std::string file_of(const std::string& header, const std::string& values) {
  const auto length = std::bit_cast<std::array<char, 8>>(uint64_t{header.size()});
  return std::string(length.begin(), length.end()) + header + values;
}

std::string entry(const std::string& dtype, const std::string& shape, const std::string& offsets) {
  return fmt::format(R"({{"w":{{"dtype":"{}","shape":{},"data_offsets":{}}}}})", dtype, shape, offsets);
}

TEST(Safetensors, RefusesHeadersThatLie) {
  const Scratch scratch;
  const std::string eight(8, 0);
  const std::string first = R"({"a":{"dtype":"F32","shape":[2],"data_offsets":[0,8]},)";
  const std::vector<std::pair<std::string, std::string>> files{
      {"abc", "cut short"},
      {std::string(8, '\xff') + "{}", "claims a header"},
      {file_of("{not json", ""), "not valid JSON"},
      {file_of("[]", ""), "JSON object"},
      {file_of(std::string(100'000, '['), ""), "nests deeper"},
      {file_of(entry("F32", "[3]", "[0,8]"), eight), "takes 12 bytes"},
      {file_of(entry("F32", "[3]", "[0,12]"), eight), "cut short"},
      {file_of(entry("F32", "[1]", "[0,4]"), eight), "but 8 follow"},
      {file_of(entry("F32", "[1]", "[4,8]"), eight), "gap"},
      {file_of(entry("F32", "[2]", "[8,0]"), eight), "offsets"},
      {file_of(entry("F32", "[-2]", "[0,8]"), eight), "not a size"},
      {file_of(entry("F32", "[4611686018427387906]", "[0,8]"), eight), "impossibly large"},
      {file_of(entry("F32", "[1,1,1,1,1,1,1,1,2]", "[0,8]"), eight), "at most 8 axes"},
      {file_of(entry("Q7", "[2]", "[0,8]"), eight), "unknown"},
      {file_of(first + entry("F32", "[2]", "[0,8]").substr(1), eight), "overlap"},
      {"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"},
      {"", "empty"},
  };
  for (const auto& [bytes, message] : files) {
    write_file(scratch / "bad.safetensors", bytes);
    EXPECT_TRUE(throws<InputError>([&] { Safetensors(scratch / "bad.safetensors"); }, {"bad.safetensors", message}));
  }
}

TEST(Safetensors, DamageIsRefusedOrHarmless) {
  const Scratch scratch;
  const std::string whole = read_file(model_folder("wan-shapes") / "text_encoder/model.safetensors");
  std::mt19937 generator(1);
  int refused = 0;
  for (int round = 0; round < 300; ++round) {
    std::string bytes = whole;
    bytes[generator() % 2500] =
        round % 2 == 0 ? static_cast<char>(generator()) : static_cast<char>('0' + (generator() % 10));
    write_file(scratch / "damaged.safetensors", bytes);
    try {
      const Safetensors file(scratch / "damaged.safetensors");
      for (const auto& [name, found] : file.entries()) EXPECT_TRUE(file.weight(name).is_finite());
    } catch (const InputError&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 150);
}

TEST(Checkpoint, SixteenBitMatricesStayInTheirFileOnTheCpu) {
  Checkpoint checkpoint(model_folder("wan-shapes") / "transformer", "diffusion_pytorch_model");
  const Weight weight = checkpoint.take("proj_out.weight", {64, 256});
  const Tensor prepared = open_device("cpu").prepare(weight, WeightUse::matrix, DType::f32);
  EXPECT_EQ(prepared.dtype(), DType::bf16);
  EXPECT_EQ(prepared.data(), weight.slices()[0].bytes.data());
}

TEST(Checkpoint, ReadsAVariantWhoseValuesAreNotAligned) {
  const Scratch scratch;
  const std::string one_and_minus_two("\x00\x3c\x00\xc0", 4);
  std::string header = entry("F16", "[1,2]", "[0,4]");
  header.resize(header.size() | 1U, ' ');
  write_file(scratch / "model.fp16.safetensors", file_of(header, one_and_minus_two));
  const Weight weight = Checkpoint(scratch.path(), "model").take("w", {1, 2});
  EXPECT_EQ(values_of(open_device("cpu").prepare(weight, WeightUse::matrix, DType::f32)), (Exact{1, -2}));
}

TEST(Checkpoint, AnIndexCannotReachOutsideItsFolder) {
  const Scratch scratch;
  for (const char* shard : {"../model.safetensors", "/model.safetensors"}) {
    write_file(scratch / "model.safetensors.index.json", fmt::format(R"({{"weight_map":{{"w":"{}"}}}})", shard));
    EXPECT_TRUE(throws<InputError>([&] { Checkpoint(scratch.path(), "model"); }, {"not a file name in its folder"}));
  }
}

}  // namespace
}  // namespace upslope::test
