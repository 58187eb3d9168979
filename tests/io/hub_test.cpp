#include "upslope/io/hub/hub.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <future>

#include "support/files.h"
#include "support/marks.h"
#include "support/mock_hub.h"
#include "upslope/core/environment.h"
#include "upslope/core/interrupt.h"
#include "upslope/core/platform.h"
#include "upslope/core/stopwatch.h"
#include "upslope/io/hub/download.h"
#include "upslope/io/hub/licence.h"
#include "upslope/models/registry.h"

namespace upslope::test {
namespace {

using Names = std::vector<std::string>;
using Request = MockHub::Request;
using Reply = MockHub::Reply;

constexpr const char* repo_name = "org/v1.0";
constexpr const char* big = "vae/diffusion_pytorch_model.safetensors";

MockHub::Files small_model() {
  static std::string weights;
  for (int i = 0; weights.size() < 2'000'000; ++i) weights += std::to_string(i);
  return {
      {"model_index.json", R"({"vae": ["diffusers", "AutoencoderKL"]})"}, {"vae/config.json", "{}"}, {big, weights}};
}

/// Adds a file for each name that `files` lacks. Each new file holds its own name.
MockHub::Files with(MockHub::Files files, const Names& names) {
  for (const std::string& name : names) files.emplace(name, name);
  return files;
}

/// Replaces the first `from` in every reply that is not a file's contents.
MockHub::Tamper replacing(const std::string& from, const std::string& to) {
  return [=](const Request& request, Reply& reply) {
    const size_t at = request.file.empty() ? reply.body.find(from) : std::string::npos;
    if (at != std::string::npos) reply.body.replace(at, from.size(), to);
  };
}

/// Each test has a home folder of its own, and none of the user's settings for the hubs.
class HubTest : public testing::Test {
 protected:
  void SetUp() override {
    if (!fs::exists(install_root() / "lib/libupslope_downloads.so")) GTEST_SKIP() << "this build cannot download";
    for (const char* name : {"XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE",
                             "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "MODELSCOPE_CACHE",
                             "MODELSCOPE_API_TOKEN", "TRANSFORMERS_OFFLINE", "HF_HUB_DISABLE_IMPLICIT_TOKEN"}) {
      set(name, "");
    }
    set("HOME", home.path());
  }

  void TearDown() override {
    for (const auto& [name, value] : saved_)
      value.empty() ? unsetenv(name.c_str()) : setenv(name.c_str(), value.c_str(), 1);
  }

  void set(const char* name, const std::string& value) {
    saved_.emplace(name, environment(name));
    setenv(name, value.c_str(), 1);
  }

  Scratch home;

 private:
  std::map<std::string, std::string> saved_;
};

class Hubs : public HubTest {
 protected:
  void SetUp() override {
    HubTest::SetUp();
    set("no_proxy", "127.0.0.1");
    if (!IsSkipped()) serve(small_model());
  }

  void serve(const MockHub::Files& files, const MockHub::Tamper& tamper = {}) {
    hub = std::make_unique<MockHub>(files, tamper);
    set("HF_ENDPOINT", hub->url() + "/");
    set("MODELSCOPE_ENDPOINT", hub->url());
  }

  /// Empties the caches, and serves these files.
  void start_afresh(const MockHub::Files& files, const MockHub::Tamper& tamper = {}) {
    fs::remove_all(home / ".cache");
    serve(files, tamper);
  }

  fs::path find() const { return find_model(repo_name, options); }
  void expect_whole() const { EXPECT_TRUE(read_file(find() / big) == small_model()[big]); }

  template <class Failure = InputError>
  testing::AssertionResult refused(const Names& words) const {
    return throws<Failure>([&] { find(); }, words);
  }

  /// Interrupts a download at the first bytes of the weights, and returns how many bytes arrived.
  uint64_t interrupt() {
    serve(small_model(), [](const Request& request, Reply& reply) {
      if (request.file == big) reply = {.body = reply.body, .sent = 1000, .falls_silent = true};
    });
    uint64_t came = 0;
    options.progress = [&](std::string_view file, uint64_t done, uint64_t /*total*/) {
      if (file == big && std::exchange(came, done) == 0) request_interrupt();
    };
    EXPECT_TRUE(refused<Interrupted>({}));
    options.progress = {};
    return came;
  }

  std::unique_ptr<MockHub> hub;
  HubOptions options{.families = known_families()};
};

TEST_F(Hubs, ARestrictedLicenceIsNamedOnceBeforeADownload) {
  Names warnings;
  options.warn = [&](const std::string& message) {
    warnings.push_back(message);
    EXPECT_EQ(hub->fetched(), Names());
  };
  options.families[0].tables.licences = {{"org/v2", "another model's licence"}};
  find();
  EXPECT_EQ(warnings, Names());

  options.families[1].tables.licences = {{"G/V1", "a licence that forbids commercial use"}, {"org", "a wider one"}};
  for (const char* name : {"huggingface", "modelscope"}) {
    options.hub = name;
    options.only_components = {"vae"};  // A single file's missing components are fetched in this way.
    start_afresh(small_model());
    find();
    find();
    EXPECT_EQ(std::exchange(warnings, {}), Names{"org/v1.0 is under a licence that forbids commercial use"});
  }
}

TEST_F(Hubs, OnlyTheChosenLoraIsFetched) {
  serve({{"ink.safetensors", "ink"}, {"oil/oil.safetensors", "oil"}, {"README.md", "x"}});
  EXPECT_TRUE(throws<InputError>([&] { find_lora(repo_name, "", options); }, {"2 safetensors", "weight_name"}));
  EXPECT_TRUE(throws<InputError>([&] { find_lora(repo_name, "../x", options); }, {"has no ../x"}));
  EXPECT_EQ(read_file(find_lora(repo_name, "oil/oil.safetensors", options)), "oil");
  EXPECT_EQ(hub->fetched(), Names{"oil/oil.safetensors"});

  start_afresh({{"ink.safetensors", "ink"}, {"README.md", "x"}});
  EXPECT_EQ(read_file(find_lora(repo_name, "", options)), "ink");
  set("HF_HUB_OFFLINE", "1");
  for (const char* name : {"", "ink.safetensors"}) EXPECT_EQ(read_file(find_lora(repo_name, name, options)), "ink");
}

TEST_F(Hubs, EachPublishedModelsRestrictionIsNamed) {
  for (const auto& [name, terms] :
       std::map<std::string, std::string>{{"Wan-AI/Wan2.2-TI2V-5B-Diffusers", ""},
                                          {"black-forest-labs/FLUX.1-schnell", ""},
                                          {"black-forest-labs/FLUX.1-dev", "forbids commercial"},
                                          {"black-forest-labs/FLUX.1-Kontext-dev", "forbids commercial"},
                                          {"black-forest-labs/FLUX.1-Fill-dev", "forbids commercial"},
                                          {"black-forest-labs/FLUX.2-klein-4B", ""},
                                          {"black-forest-labs/FLUX.2-klein-base-4B", ""},
                                          {"black-forest-labs/FLUX.2-klein-9B", "forbids commercial"},
                                          {"black-forest-labs/FLUX.2-klein-base-9B", "forbids commercial"},
                                          {"stabilityai/stable-diffusion-3.5-large", "$1 million"},
                                          {"Tongyi-MAI/Z-Image", ""},
                                          {"Tongyi-MAI/Z-Image-Turbo", ""},
                                          {"Qwen/Qwen-Image", ""},
                                          {"Qwen/Qwen-Image-2512", ""},
                                          {"Qwen/Qwen-Image-Edit-2511", ""},
                                          {"Qwen/Qwen-Image-2.1", "forbids commercial"},
                                          {"Qwen/Qwen-Image-2.1-Turbo", "forbids commercial"},
                                          {"krea/Krea-2-Raw", "$1 million"},
                                          {"krea/Krea-2-Turbo", "filter content"}}) {
    const RestrictedLicence* licence = find_licence(name, options.families);
    ASSERT_EQ(licence == nullptr, terms.empty()) << name;
    EXPECT_TRUE(licence == nullptr || contains_all(licence->terms, {terms})) << name;
  }
}

TEST_F(Hubs, OfEachPictureModelOnlyWhatIsReadIsFetched) {
  for (const char* model : {"z-image-odd", "klein-odd", "qwen-edit-2511-odd", "qwen-image21-odd", "krea2-odd"}) {
    MockHub::Files files;
    Names wanted;
    for (const auto& entry : fs::recursive_directory_iterator(model_folder(model))) {
      if (!entry.is_regular_file()) continue;
      const std::string name = entry.path().lexically_relative(model_folder(model));
      files[name] = read_file(entry.path());
      if (!name.ends_with(".jinja") && !name.ends_with("generation_config.json")) wanted.push_back(name);
    }
    start_afresh(with(files, {"README.md", "turbo.safetensors", "processor/video_preprocessor_config.json"}));
    const fs::path folder = find();
    EXPECT_NO_THROW(open_model(*open_model_files({folder}))) << model;
    Names fetched;
    for (const auto& entry : fs::recursive_directory_iterator(folder)) {
      if (entry.is_regular_file()) fetched.push_back(entry.path().lexically_relative(folder));
    }
    EXPECT_EQ(std::set(fetched.begin(), fetched.end()), std::set(wanted.begin(), wanted.end()));
  }
}

TEST_F(Hubs, OnlyTheComponentsThatAreAskedForAreFetched) {
  MockHub::Files files = with(small_model(), {"tokenizer/tokenizer.json", "tokenizer/tokenizer_config.json"});
  files["model_index.json"] =
      R"({"vae": ["diffusers", "AutoencoderKL"], "tokenizer": ["transformers", "T5Tokenizer"]})";
  serve(files);
  options.only_components = {"tokenizer"};
  find();
  EXPECT_EQ(hub->fetched(), (Names{"model_index.json", "tokenizer/tokenizer.json", "tokenizer/tokenizer_config.json"}));
  options.only_components = {};
  expect_whole();
}

TEST_F(Hubs, AProcessorIsFetchedAsTheTokenizer) {
  Names wanted{"processor/tokenizer_config.json", "processor/vocab.json", "processor/merges.txt",
               "processor/added_tokens.json", "processor/processor_config.json"};
  MockHub::Files files = with(small_model(), {"processor/video_preprocessor_config.json"});
  for (const std::string& name : wanted) files[name] = name;
  files["model_index.json"] =
      R"({"vae": ["diffusers", "AutoencoderKL"], "processor": ["transformers", "Qwen3VLProcessor"]})";
  serve(files);
  options.only_components = {"tokenizer"};
  find();
  wanted.insert(wanted.begin(), "model_index.json");
  std::ranges::sort(wanted);
  EXPECT_EQ(hub->fetched(), wanted);
}

TEST_F(Hubs, AModelForSparseAttentionIsRefusedBeforeItsWeightsCome) {
  const std::string gate = R"("blocks.0.to_gate_compress.bias")";
  const std::string header = "{" + gate + ": {}}";
  const std::string single = "transformer/diffusion_pytorch_model.safetensors";
  for (const auto& [name, bytes] : MockHub::Files{
           {single, static_cast<char>(header.size()) + std::string(7, '\0') + header + std::string(1'000'000, ' ')},
           {single + ".index.json", R"({"weight_map": {)" + gate + R"(: "shard"}})"}}) {
    MockHub::Files files = with(small_model(), {"transformer/config.json", "transformer/shard"});
    files["model_index.json"] =
        R"({"vae": ["diffusers", "AutoencoderKL"], "transformer": ["diffusers", "WanTransformer3DModel"]})";
    files[name] = bytes;
    start_afresh(files);
    EXPECT_TRUE(refused({name, "to_gate_compress", "sparse attention"}));
    EXPECT_EQ(hub->fetched(), (Names{"model_index.json", name}));
  }
}

class EachHub : public Hubs, public testing::WithParamInterface<std::string> {
 protected:
  EachHub() { options.hub = GetParam(); }
};

INSTANTIATE_TEST_SUITE_P(Hubs, EachHub, testing::Values("huggingface", "modelscope"),
                         [](const auto& each) { return each.param; });

TEST_P(EachHub, FetchesOnlyWhatAJobReads) {
  const Names needed{"image_processor/preprocessor_config.json",
                     "model_index.json",
                     "scheduler/scheduler_config.json",
                     "text_encoder/config.json",
                     "text_encoder/model.fp16-1.safetensors",
                     "text_encoder/model.fp16-2.safetensors",
                     "text_encoder/model.safetensors.index.fp16.json",
                     "text_encoder_2/config.json",
                     "tokenizer/merges.txt",
                     "tokenizer/special_tokens_map.json",
                     "tokenizer/tokenizer_config.json",
                     "tokenizer/vocab.json",
                     "vae/config.json",
                     big};
  const MockHub::Files files =
      with({{"model_index.json", R"({"_class_name": "X", "image_encoder": [null, null], "vae": ["diffusers", "VAE"],
         "image_processor": ["transformers", "CLIPImageProcessor"], "scheduler": ["diffusers", "EulerScheduler"],
         "text_encoder": ["transformers", "CLIP"], "text_encoder_2": ["transformers", "T5"],
         "tokenizer": ["transformers", "CLIPTokenizer"]})"},
            {needed[6], R"({"weight_map": {"a": "model.fp16-1.safetensors", "b": "model.fp16-2.safetensors"}})"}},
           needed);
  serve(with(files, {"README.md", "single.safetensors", "text_encoder/pytorch_model.bin", "image_encoder/config.json",
                     "text_encoder_2/model.safetensors", "vae/diffusion_pytorch_model.fp16.safetensors"}));
  options.components_without_weights = {"text_encoder_2"};
  const fs::path folder = find();
  EXPECT_EQ(hub->fetched(), needed);
  for (const auto& [name, bytes] : files) EXPECT_EQ(read_file(folder / name), bytes);

  const size_t requests = hub->requests().size();
  options.hub = GetParam() == "modelscope" ? "huggingface" : "modelscope";
  EXPECT_EQ(find(), folder);
  EXPECT_EQ(hub->requests().size(), requests);

  options = {.hub = GetParam()};
  EXPECT_TRUE(fs::exists(find() / "text_encoder_2/model.safetensors"));
  EXPECT_EQ(hub->fetched().size(), needed.size() + 1);
}

TEST_P(EachHub, ResumesAfterAnInterrupt) {
  const uint64_t came = interrupt();
  serve(small_model());
  std::vector<uint64_t> counts;
  options.progress = [&](std::string_view file, uint64_t done, uint64_t total) {
    EXPECT_EQ(file, big);
    counts.push_back(total - done);
  };
  expect_whole();
  EXPECT_EQ(hub->fetched(), Names{big});
  EXPECT_TRUE(contains_all(hub->requests().back().head, {fmt::format("Range: bytes={}-", came)}));
  EXPECT_TRUE(std::ranges::is_sorted(counts, std::greater<>()));
  EXPECT_EQ(std::ranges::count(counts, 0), 1);
}

TEST_P(EachHub, OutlastsCutsSilenceAndABusyServer) {
  set("HF_HUB_DOWNLOAD_TIMEOUT", "1");
  set("MODELSCOPE_DOWNLOAD_TIMEOUT", "1");
  serve(small_model(), [tries = 0](const Request& request, Reply& reply) mutable {
    if (request.file != big) return;
    ++tries;
    reply.sent = 200'000;
    reply.falls_silent = tries == 3;
    if (tries == 5) reply = {.status = 429, .headers = "Retry-After: 0\r\n"};
    // This reply ignores the requested range.
    if (tries == 7) reply = {.body = small_model()[big], .sent = 1'100'000};
  });
  expect_whole();
}

TEST_P(EachHub, KeepsNothingWithAWrongChecksum) {
  for (const std::string file : {"vae/config.json", big}) {
    start_afresh(small_model(), [=](const Request& request, Reply& reply) {
      if (request.file == file) reply.body[1] ^= 1;
    });
    EXPECT_TRUE(refused<Error>({file, "wrong checksum"}));
    serve(small_model());
    EXPECT_TRUE(read_file(find() / file) == small_model()[file]);
  }
}

TEST_P(EachHub, StartsAgainWhereWhatWasKeptIsBad) {
  interrupt();
  for (const auto& entry : fs::recursive_directory_iterator(home.path())) {
    if (entry.path().extension() == ".incomplete") write_file(entry.path(), "rubbish");
  }
  serve(small_model());
  expect_whole();
  EXPECT_EQ(hub->fetched(), (Names{big, big}));
}

TEST_P(EachHub, TwoAtOnceFetchEachFileOnce) {
  serve(small_model(), [](const Request& /*request*/, Reply& /*reply*/) { pause_for(0.02); });
  auto other = std::async(std::launch::async, [&] { expect_whole(); });
  expect_whole();
  other.get();
  EXPECT_EQ(hub->fetched(), (Names{"model_index.json", "vae/config.json", big}));
}

TEST_P(EachHub, SendsTheTokenToTheHubAlone) {
  set("HF_TOKEN", "secret\n");
  set("MODELSCOPE_API_TOKEN", "secret");
  const MockHub store(small_model());
  serve(small_model(), [&](const Request& request, Reply& reply) {
    if (request.file == big) reply = {.status = 302, .headers = "Location: " + store.url() + request.target + "\r\n"};
  });
  expect_whole();
  for (const Request& each : hub->requests())
    EXPECT_TRUE(contains_all(each.head, {"Authorization: Bearer secret\r\n"}));
  ASSERT_EQ(store.requests().size(), 1U);
  EXPECT_EQ(store.requests()[0].head.find("secret"), std::string::npos);
}

TEST_P(EachHub, NoNameReachesOutsideTheFolder) {
  for (const std::string& name : Names{"../../../../../../out", home / "out", "..", "a/b", ""}) {
    start_afresh(with({{"model_index.json", fmt::format(R"({{"{}": ["diffusers", "X"]}})", name)}},
                      {name + "/config.json", name + "/diffusion_pytorch_model.safetensors"}));
    EXPECT_TRUE(refused({"model_index.json", "not a plain name"})) << name;

    MockHub::Files files = with(small_model(), {"vae/" + name});
    files[std::string(big) + ".index.json"] = fmt::format(R"({{"weight_map": {{"a": "{}"}}}})", name);
    start_afresh(files);
    EXPECT_TRUE(refused({".index.json", "not a plain name"})) << name;
  }
  const std::string key = GetParam() == "modelscope" ? R"("Sha256": ")" : R"({"oid": ")";
  start_afresh(small_model(), replacing(key, key + "../../../../../"));
  EXPECT_TRUE(refused<Error>({"the checksum \"../"}));
  EXPECT_FALSE(fs::exists(home / "out"));
}

TEST_P(EachHub, SaysWhatIsMissing) {
  EXPECT_TRUE(throws<InputError>([&] { find_model("org/other", options); }, {"org/other", hub->url(), "404", "--hub"}));
  MockHub::Files files = small_model();
  files.erase(big);
  serve(files);
  EXPECT_TRUE(refused({"lacks", big}));
  start_afresh(with({{"config.json", "{}"}}, {"model.safetensors"}));
  EXPECT_TRUE(refused({"neither a model_index.json nor Wan's"}));
}

TEST_F(Hubs, FetchesAnOriginalWanModel) {
  const Names shared{"google/umt5-xxl/tokenizer.json", "google/umt5-xxl/tokenizer_config.json"};
  const std::string config = R"({"_class_name": "WanModel", "model_type": "i2v"})";
  const auto expect_fetched = [&](const MockHub::Files& files) {
    start_afresh(
        with(files, {"models_t5_umt5-xxl-enc-bf16.pth", "assets/logo.png", "xlm-roberta-large/tokenizer.json"}));
    find();
    EXPECT_TRUE(std::ranges::equal(hub->fetched(), files, {}, {}, &MockHub::Files::value_type::first));
  };
  options.components_without_weights = {"text_encoder"};
  expect_fetched(
      with(with({{"config.json", config}}, shared), {"diffusion_pytorch_model.safetensors", "Wan2.1_VAE.pth",
                                                     "models_clip_open-clip-xlm-roberta-large-vit-huge-14.pth"}));
  expect_fetched(with(with({{"high_noise_model/config.json", config}}, shared),
                      {"high_noise_model/diffusion_pytorch_model.safetensors", "low_noise_model/config.json",
                       "low_noise_model/diffusion_pytorch_model.safetensors", "Wan2.1_VAE.pth"}));
}

TEST_F(Hubs, WritesHuggingFacesLayout) {
  set("HF_HOME", "~/hf");
  const fs::path root = home / "hf/hub/models--org--v1.0";
  EXPECT_EQ(find(), root / "snapshots" / MockHub::commit);
  EXPECT_EQ(read_file(root / "refs/main"), MockHub::commit);
  // The blob's name is what `git hash-object` gives for "{}".
  EXPECT_EQ(fs::read_symlink(find() / "vae/config.json"), "../../../blobs/9e26dfeeb6e641a33dae4961196235bdb965b21b");

  fs::remove(fs::canonical(find() / big));
  set("HF_HUB_OFFLINE", "True");
  EXPECT_TRUE(refused({"HF_HUB_OFFLINE", "lacks", big}));
  set("HF_HUB_OFFLINE", "0");
  expect_whole();
  set("HF_HUB_CACHE", home / "elsewhere");
  EXPECT_EQ(find(), home / "elsewhere/models--org--v1.0/snapshots" / MockHub::commit);
}

TEST_F(Hubs, KeepsToTheVariantThatIsCached) {
  const std::string half = "vae/diffusion_pytorch_model.fp16.safetensors";
  MockHub::Files files = with(small_model(), {half});
  files.erase(big);
  serve(files);
  fs::remove(find() / "vae/config.json");
  serve(with(small_model(), {half}));
  EXPECT_TRUE(fs::exists(find() / "vae/config.json"));
  EXPECT_EQ(hub->fetched(), Names{});
}

TEST_F(Hubs, FindsEachOfModelScopesLayouts) {
  options.hub = "modelscope";
  const fs::path cache = home / ".cache/modelscope";
  fs::path folder = find();
  EXPECT_EQ(folder, cache / "models/org--v1.0/snapshots/master");
  for (const char* older : {"hub/org/v1.0", "models/org/v1___0", "hub/models/org/v1___0"}) {
    fs::create_directories((cache / older).parent_path());
    fs::rename(std::exchange(folder, cache / older), cache / older);
    EXPECT_EQ(find(), folder);
  }
  fs::remove(folder / big);
  write_file(folder / "vae/config.json", "[]");  // This stands for a file of an older revision.
  EXPECT_EQ(find(), folder);
  EXPECT_EQ(read_file(folder / "vae/config.json"), "{}");
}

TEST_F(Hubs, SaysHowToOpenAGatedModel) {
  serve(small_model(), [](const Request& request, Reply& reply) {
    if (request.file.empty() || request.head.find("Bearer saved\r\n") != std::string::npos) return;
    reply = {.status = 401, .headers = "X-Error-Code: GatedRepo\r\n", .body = "no"};
  });
  EXPECT_TRUE(refused({"is gated, and no token", "https://huggingface.co/org/v1.0", "HF_TOKEN"}));
  write_file(home / ".cache/huggingface/token", "saved\n");
  set("HF_TOKEN", "wrong");
  EXPECT_TRUE(refused({"is gated, and your token"}));
  set("HF_TOKEN", "");
  expect_whole();
  start_afresh(small_model(), replacing(R"({"oid": ")", R"({"oid": "****", "x": ")"));
  EXPECT_TRUE(refused({"is gated"}));
}

TEST_F(Hubs, AnExpiredTokenBlocksOnlyWhatNeedsOne) {
  const auto rejecting = [](bool is_private) {
    return [=](const Request& request, Reply& reply) {
      if (is_private) reply = {.status = 401, .headers = "X-Error-Message: Invalid username or password.\r\n"};
      if (request.head.find("Bearer old\r\n") == std::string::npos) return;
      reply = {.status = 401, .headers = "X-Error-Message: User Access Token is expired\x1b[2J\r\n"};
    };
  };
  set("HF_TOKEN", "old");
  serve(small_model(), rejecting(true));
  EXPECT_TRUE(refused({"User Access Token is expired\\x1b", "hf auth login"}));
  serve(small_model(), rejecting(false));
  expect_whole();
}

TEST_F(Hubs, WaitsUntilTheRateLimitEnds) {
  serve(small_model(), [since = std::optional<Stopwatch>()](const Request& /*request*/, Reply& reply) mutable {
    if (!since) since.emplace();
    if (since->seconds() < 0.9) reply = {.status = 429, .headers = "RateLimit: \"api\";r=0;t=0\r\nRetry-After: 0\r\n"};
  });
  expect_whole();
  start_afresh(small_model(), [](const Request& /*request*/, Reply& reply) {
    reply = {.status = 429, .headers = "RateLimit: \"api\"; r=0; t=3599\r\nX-Error-Message: Slow down\r\n"};
  });
  EXPECT_TRUE(refused<Error>({"3600 s", "Slow down"}));
  EXPECT_EQ(hub->requests().size(), 1U);
}

TEST_F(Hubs, HeedsTheSwitchesOfHuggingFacesClient) {
  set("TRANSFORMERS_OFFLINE", "True");
  EXPECT_TRUE(refused({"TRANSFORMERS_OFFLINE"}));
  EXPECT_TRUE(hub->requests().empty());

  set("HF_HUB_OFFLINE", "0");
  set("HF_TOKEN", "secret");
  set("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1");
  expect_whole();
  for (const Request& each : hub->requests()) EXPECT_EQ(each.head.find("secret"), std::string::npos);
}

TEST_F(Hubs, ChecksTheIndexAndTheRoomBeforeAnyWeights) {
  options.check_index = [](const Config& index) { require_input(!index.has("vae"), "of no use"); };
  EXPECT_TRUE(refused({"of no use"}));
  EXPECT_EQ(hub->fetched(), Names{"model_index.json"});

  options.check_index = {};
  MockHub::Files files = small_model();
  std::vector<std::string> map;
  for (int i = 0; i < 500; ++i) {
    files[fmt::format("vae/{}", i)] = "7 bytes";
    map.push_back(fmt::format(R"("{0}": "{0}")", i));
  }
  files[std::string(big) + ".index.json"] = fmt::format(R"({{"weight_map": {{{}}}}})", fmt::join(map, ","));
  serve(files, [](const Request& request, Reply& reply) {
    for (int i = 0; i < 500; ++i) replacing(R"("size": 7,)", R"("size": 1000000000000,)")(request, reply);
  });
  EXPECT_TRUE(refused({"needs 500000.0 GB more", "HF_HUB_CACHE"}));
  EXPECT_EQ(hub->fetched(), Names{std::string(big) + ".index.json"});
}

TEST_F(Hubs, RefusesRepliesThatMakeNoSense) {
  const auto refuses = [&](const MockHub::Tamper& tamper, const std::string& words) {
    start_afresh(small_model(), tamper);
    return refused<Error>({hub->url(), words, "HF_ENDPOINT"});
  };
  EXPECT_TRUE(refuses(replacing("012", "../"), "the commit"));
  EXPECT_TRUE(refuses(replacing("sha", "other"), "sha"));
  EXPECT_TRUE(refuses(replacing("{", "<html>"), "<html>"));
  EXPECT_TRUE(refuses(replacing("{", std::string(16'000'000, ' ')), "over 16000000 bytes"));
  EXPECT_TRUE(refuses(replacing(R"("size": 2,)", R"("size": -2,)"), "over the limit"));
  EXPECT_TRUE(refuses(replacing(R"("size": 2,)", R"("size": 1,)"), "more than the 1 bytes"));
  const auto adding = [](int status, const std::string& header) {
    return [=](const Request& /*request*/, Reply& reply) { reply = {status, header + "\r\n", reply.body}; };
  };
  EXPECT_TRUE(refuses(adding(200, R"(Link: </?recursive=true>; rel="next")"), "over 20 pages"));
  EXPECT_TRUE(refuses(adding(503, "Retry-After: 0"), "HTTP 503"));
  EXPECT_EQ(hub->requests().size(), 6U);
}

TEST_F(Hubs, TakesAFolderAndRefusesOtherNames) {
  EXPECT_EQ(find_model(home.path(), options), home.path());
  for (const char* name : {"", "name", "./a", "../a", "a/..", "/a/b", "a/b/c", "a/b?c", "a--b/c"}) {
    EXPECT_TRUE(throws<InputError>([&] { find_model(name, options); }, {"--model", "ORG/NAME"})) << name;
  }
  options.hub = "other";
  EXPECT_TRUE(refused({"--hub", "\"other\"", "modelscope"}));
  EXPECT_TRUE(hub->requests().empty());

  options.hub = "huggingface";
  write_file(home / ".cache", "");
  EXPECT_TRUE(refused({"cannot be written", "HF_HUB_CACHE"}));
}

using SlowHub = HubTest;
MARK_SUITE(SlowHub, heavy_tier);

TEST_F(SlowHub, DownloadsFromHuggingFace) {
  const std::string name = "google/flan-t5-small";
  EXPECT_TRUE(throws<InputError>([&] { find_model(name, {.families = known_families()}); },
                                 {"neither a model_index.json nor Wan's"}));

  const auto repository = huggingface_repository(name);
  const Revision revision = repository->latest();
  const auto fetch = [&](const DownloadProgress& progress) {
    download(repository->client(), revision, {"config.json", "spiece.model", "model.safetensors"}, progress);
  };
  const auto stop = [](std::string_view /*file*/, uint64_t done, uint64_t /*total*/) {
    if (done > 50'000'000) throw Interrupted();
  };
  EXPECT_TRUE(throws<Interrupted>([&] { fetch(stop); }, {}));
  fetch({});
  EXPECT_EQ(fs::file_size(revision.folder / "model.safetensors"), 307'867'048U);
}

}  // namespace
}  // namespace upslope::test
