#include <bit>

#include "support/layouts.h"
#include "support/reading.h"
#include "support/stored.h"
#include "support/tokenizing.h"
#include "upslope/io/formats/pickle.h"

namespace upslope::test {
namespace {

using namespace std::string_literals;

StoredTensors tensors_in(const std::string& name) {
  StoredTensors tensors = read_tensor_file(data("formats/" + name)).tensors;
  join_scales(tensors);
  return tensors;
}

testing::AssertionResult refuses(const std::string& bytes, const std::vector<std::string>& message) {
  return throws<InputError>([&] { read_tensor_file(bytes, "the file", {}); }, message);
}

std::string edited(const std::string& name, const std::string& from, const std::string& to) {
  std::string bytes = read_file(data("formats/" + name));
  return bytes.replace(bytes.find(from), from.size(), to);
}

template <class T>
std::string bytes_of(T value) {
  const auto bytes = std::bit_cast<std::array<char, sizeof(T)>>(value);
  return {bytes.begin(), bytes.end()};
}

TEST(Formats, GiveWhatPyTorchTheGgufPackageAndComfyUiRead) {
  const Stored exact("formats");
  for (const auto& [file, count] : std::map<std::string, size_t>{{"types.gguf", 18},
                                                                 {"fp8.safetensors", 7},
                                                                 {"comfyui.safetensors", 12},
                                                                 {"plain.pth", 12},
                                                                 {"wrapped.pth", 12},
                                                                 {"zip64.pth", 12}}) {
    const StoredTensors tensors = tensors_in(file);
    const double bound = file == "comfyui.safetensors" ? 1e-6 : 1e-7;  // A rotation sums 256 values in fp32.
    EXPECT_EQ(tensors.size(), count) << file;
    for (const auto& [name, tensor] : tensors) {
      const Array loaded = array_of(tensor.weight());
      const Array wanted = array_of(exact.weight(name));
      EXPECT_EQ(loaded.shape, wanted.shape) << file << ' ' << name;
      EXPECT_TRUE(are_alike({{name, loaded}}, {{name, wanted}}, bound)) << file;
      EXPECT_TRUE(are_alike({{name, {{}, tensor.values()}}}, {{name, wanted}}, bound)) << file;
    }
  }
}

TEST(Formats, WeightsStayInTheirFile) {
  for (const auto& [file, name] : {std::pair{"types.gguf", "Q4_K"},
                                   {"types.gguf", "reshaped"},
                                   {"fp8.safetensors", "new_rows.weight"},
                                   {"comfyui.safetensors", "int8_convrot.weight"},
                                   {"comfyui.safetensors", "nvfp4.weight"},
                                   {"plain.pth", "last_rows"},
                                   {"plain.pth", "fp8"}}) {
    const StoredTensor tensor = tensors_in(file).at(name);
    EXPECT_EQ(tensor.weight().slices()[0].bytes.data(), tensor.data) << name;
  }
}

TEST(Formats, AQuantisationThatIsNotImplementedIsNamed) {
  const auto fails = [](const std::string& from, const std::string& to, const std::vector<std::string>& message) {
    const std::string bytes = edited("comfyui.safetensors", from, to);
    StoredTensors tensors = read_tensor_file(bytes, "the file", {}).tensors;
    return throws<InputError>([&] { join_scales(tensors); }, message);
  };
  EXPECT_TRUE(fails(R"("format": "convrot_w4a4")", R"("format": "w6a8_int8"   )", {"w4a4.weight", "w6a8_int8"}));
  EXPECT_TRUE(fails(R"("convrot": true)", R"("twisted": true)", {"twisted", "does not implement"}));
  EXPECT_TRUE(fails(R"("convrot_groupsize": 256)", R"("convrot_groupsize": 128)", {"128", "power of 4"}));
  EXPECT_TRUE(fails("w4a4.comfy_quant", "w4a4.comfy_lost_", {"w4a4.weight", "neither a comfy_quant"}));
  EXPECT_TRUE(fails("w4a4.weight_scale", "w4a4.weight_lost_", {"w4a4.weight", "lacks the weight_scale"}));
  EXPECT_TRUE(fails("nvfp4.weight_scale_2", "nvfp4.weight_lost__2", {"nvfp4.weight", "weight_scale_2"}));
  EXPECT_TRUE(fails("\"blocks.weight\"", "\"block.qweight\"", {"qweight", "GPTQ"}));
}

TEST(Gguf, RefusesOtherTypesAndHeadersThatLie) {
  const auto header = [](uint64_t tensors, uint64_t keys) {
    return "GGUF" + bytes_of(3) + bytes_of(tensors) + bytes_of(keys);
  };
  const auto text = [](const std::string& value) { return bytes_of(uint64_t{value.size()}) + value; };
  const auto tensor = [&](int64_t width, int32_t type, int64_t offset) {
    return header(1, 0) + text("w") + bytes_of(1) + bytes_of(width) + bytes_of(type) + bytes_of(offset) +
           std::string(64, 0);
  };
  std::string nested = header(0, 1) + text("key") + bytes_of(9);
  for (int level = 0; level < 1000; ++level) nested += bytes_of(9) + bytes_of(int64_t{1});

  EXPECT_TRUE(reads_whole(tensor(4, 0, 0)));
  EXPECT_TRUE(refuses(tensor(256, 16, 0), {"\"w\" is IQ2_XXS", "Q4_K"}));
  EXPECT_TRUE(refuses(tensor(4, 99, 0), {"of type 99"}));
  EXPECT_TRUE(refuses(tensor(400, 0, 0), {"cut short"}));
  EXPECT_TRUE(refuses(tensor(4, 0, -8), {"cut short"}));
  EXPECT_TRUE(refuses(tensor(33, 8, 0), {"not whole blocks"}));
  EXPECT_TRUE(refuses(tensor(-1, 0, 0), {"impossibly large"}));
  EXPECT_TRUE(refuses(header(1 << 30, 0), {"the limits are"}));
  EXPECT_TRUE(refuses(header(1, 0) + text("w") + bytes_of(9), {"9 axes"}));
  EXPECT_TRUE(refuses(nested, {"nest deeper"}));
  EXPECT_TRUE(refuses(header(0, 1) + text("general.alignment") + bytes_of(4) + bytes_of(0), {"alignment 0"}));
  EXPECT_TRUE(refuses("GGUF" + bytes_of(1), {"version 1"}));
}

TEST(Pth, RefusesCallsAndViewsThatLie) {
  EXPECT_TRUE(refuses(read_file(data("formats/call.pth")), {"asks to run \"print\""}));
  EXPECT_TRUE(refuses(edited("plain.pth", "K\x02K\x03\x86", "K\x03K\x03\x86"), {"[3, 3]", "past its storage"}));
  EXPECT_TRUE(refuses(edited("plain.pth", "K\x03K\x01\x86", "K\x04K\x01\x86"), {"[2, 3]", "past its storage"}));
  EXPECT_TRUE(refuses(edited("plain.pth", "FloatStorage", "FlootStorage"), {"FlootStorage"}));
  EXPECT_TRUE(refuses(edited("plain.pth", "little", "big   "), {"little-endian"}));
  EXPECT_TRUE(refuses(read_file(data("formats/plain.pth")).substr(0, 3000), {"cut short"}));
  EXPECT_TRUE(refuses("\x80\x02\x8a\x0a\x6c\xfc\x9c\x46"s, {"before 1.6"}));
}

TEST(Pickle, HasLimitsAndNeedsNoRecursion) {
  const auto fails = [](const std::string& bytes, const std::string& message) {
    return throws<Error>([&] { Pickle{bytes}; }, {message});
  };
  EXPECT_TRUE(fails(std::string(Pickle::max_bytes + 1, 'N'), "the limit is"));
  EXPECT_TRUE(fails(std::string(Pickle::max_objects + 1, 'N'), "objects"));
  EXPECT_TRUE(fails(std::string(3 * Pickle::max_objects, '('), "references"));
  EXPECT_TRUE(fails("h\x07.", "never stored"));
  EXPECT_TRUE(fails("i", "opcode 0x69"));
  const std::string deep = "N" + std::string(500'000, '\x85') + ".";
  EXPECT_EQ(Pickle(deep).root().kind, Pickle::Kind::list);
}

TEST(Formats, FilesPastTheLimitsAreRefused) {
  const auto entry = [](const std::string& name, const std::string& shape) {
    return fmt::format(R"("{}":{{"dtype":"F32","shape":[{}],"data_offsets":[0,0]}})", name, shape);
  };
  const auto file = [](const std::string& entries) { return bytes_of(entries.size() + 2) + "{" + entries + "}"; };
  EXPECT_TRUE(refuses(file(entry(std::string(TensorFile::longest_name + 1, 'a'), "0")), {"the limit is 1024"}));
  EXPECT_TRUE(refuses(file(entry("a", "0,1,1,1,1,1,1,1,1")), {"8 axes"}));

  TensorFile crowded;
  for (size_t i = 0; i < TensorFile::max_tensors; ++i) crowded.add(std::to_string(i), {});
  EXPECT_TRUE(throws<Error>([&] { crowded.add("one more", {}); }, {"over 100000 tensors"}));

  const Scratch scratch;
  write_file(scratch / "spiece.model", "\n");
  fs::resize_file(scratch / "spiece.model", 16'000'001);
  EXPECT_TRUE(throws<InputError>([&] { Tokenizer{scratch.path()}; }, {"spiece.model", "the limit is"}));
}

/// Changes a few bytes, or cuts some out.
std::string damaged(std::string bytes, std::mt19937& generator) {
  for (auto changes = 1 + (generator() % 3); changes > 0; --changes) {
    const size_t reach = generator() % 2 == 0 ? bytes.size() : std::min<size_t>(bytes.size(), 1200);
    const size_t at = generator() % reach;
    switch (generator() % 5) {
      case 0: bytes.erase(at, 1 + (generator() % 4)); break;
      case 1: bytes[at] = static_cast<char>('0' + (generator() % 10)); break;
      case 2: bytes[at] = static_cast<char>(bytes[at] ^ (1 << (generator() % 8))); break;
      default: bytes[at] = static_cast<char>(generator());
    }
  }
  return bytes;
}

/// Any failure but an InputError ends the test.
void expect_damage_is_refused_or_harmless(const std::string& name, int rounds,
                                          const std::function<bool(const std::string&)>& reads) {
  const std::string whole = read_file(data("formats/" + name));
  ASSERT_TRUE(reads(whole)) << name;
  std::mt19937 generator(1);
  int refused = 0;
  for (int round = 0; round < rounds; ++round) refused += reads(damaged(whole, generator)) ? 0 : 1;
  EXPECT_GT(refused, rounds / 4) << name;
  EXPECT_LT(refused, rounds) << name;
}

TEST(Formats, DamageIsRefusedOrHarmless) {
  for (const char* name :
       {"fp8.safetensors", "comfyui.safetensors", "plain.pth", "wrapped.pth", "zip64.pth", "types.gguf"}) {
    expect_damage_is_refused_or_harmless(name, 1000, reads_whole);
  }
}

TEST(Formats, NoFileThatIsCutShortIsRead) {
  for (const char* name : {"fp8.safetensors", "plain.pth", "types.gguf"}) {
    const std::string whole = read_file(data("formats/"s + name));
    constexpr size_t padding = 64;
    for (size_t size = 0; size + padding < whole.size(); size += 7) {
      EXPECT_FALSE(reads_whole(whole.substr(0, size))) << name << ' ' << size;
    }
  }
}

TEST(Formats, DamageToATokenizerIsRefusedOrHarmless) {
  const Scratch scratch;
  for (const char* name : {"spiece.tokenizer", "unigram.tokenizer", "clip.tokenizer", "merges.tokenizer"}) {
    expect_damage_is_refused_or_harmless(name, 200,
                                         [&](const std::string& bytes) { return tokenizes(bytes, scratch.path()); });
  }
}

}  // namespace
}  // namespace upslope::test
