#include <algorithm>
#include <csignal>
#include <sstream>
#include <thread>

#include "cli/program.h"
#include "support/layouts.h"
#include "support/ranks.h"
#include "upslope/io/json.h"

namespace upslope::test {
namespace {

/// The runs are those of tests/reference/make_training.py.
class FineTuning : public Program {
 protected:
  static Words training(const std::string& kind, const std::string& folder, const Words& flags = {}) {
    const Words lora{"--lora_rank=3",
                     "--lora_alpha=6",
                     "--learning_rate=1e-2",
                     "--lr_scheduler=cosine",
                     "--max_grad_norm=0.05",
                     "--lora_target_modules",
                     "to_q",
                     "to_k",
                     "to_v",
                     "to_out.0",
                     "ffn.net.0.proj"};
    const Words full{"--lora_rank=0", "--learning_rate=1e-3", "--lr_scheduler=linear",
                     "--weighting_scheme=logit_normal"};
    return Words{"train",
                 "--model",
                 model_folder("wan-odd"),
                 "--data",
                 data("training.parquet"),
                 "--output_dir",
                 folder,
                 "--device=cpu",
                 "--dtype=fp32",
                 "--max_train_steps=10",
                 "--train_batch_size=2",
                 "--seed=7",
                 "--flow_shift=3",
                 "--training_cfg_rate=0.25",
                 "--weight_decay=0.1",
                 "--lr_warmup_steps=2"} +
           (kind == "lora" ? lora : full) + flags;
  }

  void train(const std::string& kind, const std::string& folder, const Words& flags = {}) const {
    const auto outcome =
        run(training(kind, folder, flags), {"ASCEND_HOME_PATH=" + (install_root() / "cann_emulator").string()});
    ASSERT_EQ(outcome.status, 0) << outcome.errors;
  }

  /// Expects a LoRA run in the folder "run" to be refused with this message.
  testing::AssertionResult refuses(const Words& flags, const Words& message) const {
    const auto outcome = run(training("lora", "run", flags));
    if (outcome.status != 2) return testing::AssertionFailure() << "exit " << outcome.status << ": " << outcome.errors;
    return contains_all(outcome.errors, message);
  }

  Exact logged(const std::string& folder, const char* name) const {
    Exact values;
    std::istringstream lines(read_file(here_ / folder / "log.jsonl"));
    for (std::string line; std::getline(lines, line);) values.push_back(Json::parse(line).at(name));
    return values;
  }

  /// Returns the values of every trained tensor, in the order of their names.
  Exact weights_of(const std::string& folder) const {
    Exact all;
    const Safetensors file(here_ / folder / "checkpoint.safetensors");
    for (const auto& [name, entry] : file.entries()) {
      if (!name.starts_with("weight/")) continue;
      const Exact values = tensor_in(folder + "/checkpoint.safetensors", name);
      all.insert(all.end(), values.begin(), values.end());
    }
    return all;
  }

  void expect_pytorchs_steps(const std::string& kind, const std::string& folder) const {
    for (const char* name : {"loss", "grad_norm"}) {
      const Exact wanted = Stored("training").values(kind + "." + name);
      const Exact found = logged(folder, name);
      ASSERT_EQ(found.size(), wanted.size());
      for (size_t i = 0; i < found.size(); ++i)
        EXPECT_NEAR(found[i] / wanted[i], 1, 1e-3) << name << " of step " << i + 1;
    }
  }

  /// Starts a run, and sends it a signal once its log has `steps` lines.
  Subprocess::Outcome signalled(const Words& arguments, const std::string& folder, int64_t steps, int signal) const {
    Subprocess process(command(arguments));
    const fs::path log = here_ / folder / "log.jsonl";
    for (int tries = 0; tries < 100'000 && (!fs::exists(log) || std::ranges::count(read_file(log), '\n') < steps);
         ++tries) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    kill(process.id(), signal);
    return process.finish();
  }
};

class FineTuningOn : public FineTuning, public testing::WithParamInterface<std::string> {
 protected:
  void SetUp() override {
    if (const std::string obstacle = obstacle_to({.ranks = 2, .platform = GetParam()}); !obstacle.empty())
      GTEST_SKIP() << obstacle;
  }

  static Words on_device(const Words& flags = {}) { return Words{"--device", GetParam()} + flags; }
};
MARK_SUITE(FineTuningOn, unsanitized.on("npu"));

TEST_P(FineTuningOn, TenStepsFollowPytorch) {
  for (const auto& [kind, recompute] : {std::pair("lora", "selective"), {"lora", "none"}, {"full", "full"}}) {
    train(kind, recompute, on_device({"--recompute", recompute}));
    expect_pytorchs_steps(kind, recompute);
  }
  train("lora", "bf16", on_device({"--dtype", "bf16", "--recompute", "selective"}));
  EXPECT_TRUE(Stored("training").matches("lora.grad_norm", logged("bf16", "grad_norm"), DType::bf16, 0));
}

MARK(long_tier, unsanitized);
TEST_P(FineTuningOn, TwoRanksGiveOneRanksWeights) {
  const Words shared = GetParam() == "cuda" ? Words{"--transport", "host"} : Words();
  for (const std::string kind : {"lora", "full"}) {
    train(kind, kind, on_device({"--max_train_steps", "4"}));
    for (const std::string split : {"--data_parallel_degree", "--ulysses_degree"}) {
      const std::string folder = kind + split;
      train(kind, folder, on_device({"--max_train_steps", "4", "--recompute", "selective", split, "2"}) + shared);
      EXPECT_LE(relative_error(weights_of(folder), weights_of(kind)), 1e-4) << kind << " " << split;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, FineTuningOn, testing::ValuesIn(platform_names()),
                         [](const auto& given) { return given.param; });

MARK(unsanitized);
TEST_F(FineTuning, ARunThatIsKilledResumesBitForBit) {
  // The run then spends much of its time saving, so kills land there.
  const Words flags{"--checkpointing_steps", "1", "--max_train_steps", "24"};
  train("full", "whole", flags);
  for (const int64_t steps : {1, 4, 7, 11}) signalled(training("full", "killed", flags), "killed", steps, SIGKILL);
  train("full", "killed", flags);
  for (const char* file : {"checkpoint.safetensors", "transformer/diffusion_pytorch_model.safetensors"}) {
    EXPECT_TRUE(read_file(here_ / "killed" / file) == read_file(here_ / "whole" / file)) << file;
  }
  EXPECT_EQ(logged("killed", "loss"), logged("whole", "loss"));
}

TEST_F(FineTuning, SigtermSavesAndAnotherRankCountResumes) {
  if (const std::string obstacle = obstacle_to({.ranks = 2}); !obstacle.empty()) GTEST_SKIP() << obstacle;
  const Words endless{"--lr_scheduler", "constant", "--checkpointing_steps", "100000", "--max_train_steps", "100000"};
  const auto outcome =
      signalled(training("lora", "stopped", endless + Words{"--num_devices", "2"}), "stopped", 2, SIGTERM);
  EXPECT_TRUE(contains_all(outcome.errors, {"Stopped after step", "checkpoint.safetensors"}));
  const Words to_the_end{"--max_train_steps", std::to_string(logged("stopped", "step").size() + 3)};
  train("lora", "stopped", endless + to_the_end + Words{"--ulysses_degree", "3"});
  train("lora", "whole", endless + to_the_end);
  EXPECT_LE(relative_error(weights_of("stopped"), weights_of("whole")), 1e-4);
}

TEST_F(FineTuning, AHangUpSavesOnOneRankOrSeveral) {
  for (const std::string ranks : {"1", "2"}) {
    if (const std::string obstacle = obstacle_to({.ranks = 2}); ranks == "2" && !obstacle.empty())
      GTEST_SKIP() << obstacle;
    const Words endless{"--checkpointing_steps=100000", "--max_train_steps=100000", "--num_devices", ranks};
    const auto outcome = signalled(training("lora", ranks, endless), ranks, 2, SIGHUP);
    EXPECT_TRUE(contains_all(outcome.errors, {"Stopped after step"}));
    EXPECT_TRUE(fs::exists(here_ / ranks / "checkpoint.safetensors"));
  }
}

TEST_F(FineTuning, ACtrlCThatComesTwiceSavesAndOnlyALaterOneDoesNot) {
  using std::chrono::milliseconds;
  const auto saves = [&](const std::string& clips_in_a_step, milliseconds gap) {
    const Words endless{"--max_train_steps=100000", "--gradient_accumulation_steps", clips_in_a_step};
    Subprocess process(command(training("lora", clips_in_a_step, endless)));
    EXPECT_TRUE(comes_true([&] { return process.errors_so_far().find("0/100000") != std::string::npos; }, 30));
    kill(process.id(), SIGINT);
    std::this_thread::sleep_for(gap);
    kill(process.id(), SIGINT);
    EXPECT_EQ(process.finish().status, 128 + SIGINT);
    return fs::exists(here_ / clips_in_a_step / "checkpoint.safetensors");
  };
  EXPECT_TRUE(saves("100", milliseconds(20)));
  EXPECT_FALSE(saves("10000", milliseconds(1500)));
}

TEST_F(FineTuning, ARunKnowsItsInputsByTheirContents) {
  train("lora", "run", {"--max_train_steps=2"});
  Arrays weights = arrays_of("wan-odd", "transformer");
  weights.at("blocks.1.ffn.net.2.weight").values[5] += 0.5F;
  EXPECT_TRUE(refuses({"--transformer", write_safetensors(here_ / "other", weights)}, {"another --model"}));
  EXPECT_TRUE(refuses({"--lora", "run/lora.safetensors"}, {"its own --lora"}));

  fs::create_directory(here_ / "stills");
  write_file(here_ / "stills/a.txt", "a ball");
  const auto preprocess = [&](const fs::path& picture) {
    fs::copy(picture, here_ / "stills/a.png", fs::copy_options::overwrite_existing);
    const auto outcome = run({"preprocess", "--model", model_folder("wan-odd"), "--device=cpu", "--data=stills",
                              "--output_dir=data", "--height=16", "--width=16", "--num_frames=1", "--overwrite"});
    ASSERT_EQ(outcome.status, 0) << outcome.errors;
  };
  preprocess(data("photo.png"));
  fs::remove_all(here_ / "run");
  train("lora", "run", {"--data=data", "--max_train_steps=1"});
  fs::rename(here_ / "data", here_ / "moved");
  train("lora", "run", {"--data=moved", "--max_train_steps=2"});
  ASSERT_EQ(run(quick({"--prompt=a", "--num_frames=1", "--output=other.png"})).status, 0);
  preprocess(here_ / "other.png");
  EXPECT_TRUE(refuses({"--data=data"}, {"another --data"}));
}

TEST_F(FineTuning, AFinishedRunIsNotPassedOffAsAnothers) {
  train("lora", "run", {"--max_train_steps=2"});
  EXPECT_TRUE(refuses({"--max_train_steps=2", "--learning_rate=0.5"}, {"nothing would be trained", "--learning_rate"}));
  const auto same = run(training("lora", "run", {"--max_train_steps=2"}));
  EXPECT_EQ(same.status, 0);
  EXPECT_TRUE(contains_all(same.errors, {"Nothing was left to train"}));
}

TEST_F(FineTuning, AnotherProgramsLogIsKept) {
  fs::create_directory(here_ / "run");
  write_file(here_ / "run/log.jsonl", "{\"step\": 1, \"accuracy\": 0.5}\n");
  EXPECT_TRUE(refuses({}, {"log.jsonl", "not this run's"}));
  EXPECT_EQ(read_file(here_ / "run/log.jsonl"), "{\"step\": 1, \"accuracy\": 0.5}\n");
}

// At a rate of 0 the result is what the run started from.
TEST_F(FineTuning, ALoraIsContinued) {
  const std::string lora = data("loras/musubi.safetensors:0.5");
  const auto outcome =
      run({"train", "--model", model_folder("wan-odd"), "--data", data("training.parquet"), "--device=cpu",
           "--output_dir=run", "--lora", lora, "--max_train_steps=1", "--learning_rate=0"});
  ASSERT_EQ(outcome.status, 0) << outcome.errors;
  const auto video = [&](const std::string& file) {
    EXPECT_EQ(run(quick({"--prompt=a", "--lora", file, "--output=out.safetensors"})).status, 0);
    return tensor_in("out.safetensors", "video");
  };
  EXPECT_LE(relative_error(video("run/lora.safetensors"), video(lora)), 1e-5);
  EXPECT_GT(relative_error(video("run/lora.safetensors:0"), video(lora)), 1e-3);

  fs::remove_all(here_ / "run");
  EXPECT_TRUE(refuses({"--lora", lora}, {"of rank 2", "--lora_rank 3"}));
  EXPECT_TRUE(refuses({"--lora", data("loras/comfyui.safetensors")}, {"diff_b", "--lora_rank 0"}));
}

TEST_F(FineTuning, ACheckpointOfTheFirstFormatResumes) {
  fs::create_directory(here_ / "run");
  fs::copy(data("checkpoint-1.safetensors"), here_ / "run/checkpoint.safetensors");
  train("lora", "run");
  const Exact wanted = Stored("training").values("lora.loss");
  EXPECT_LE(relative_error(logged("run", "loss"), {wanted.begin() + 2, wanted.end()}), 1e-3);
}

TEST_F(FineTuning, AFullDiskOrANonFiniteLossLeavesTheLastCheckpoint) {
  train("lora", "run", {"--max_train_steps", "2"});
  const std::string saved = read_file(here_ / "run/checkpoint.safetensors");
  const auto full = Subprocess(Words{"prlimit", "--fsize=8000"} + command(training("lora", "run"))).finish();
  EXPECT_EQ(full.status, 1);
  EXPECT_TRUE(contains_all(full.errors, {"checkpoint.safetensors", "File too large"}));
  const auto diverged = run(training("lora", "run", {"--learning_rate", "1e30"}));
  EXPECT_EQ(diverged.status, 1);
  EXPECT_TRUE(contains_all(diverged.errors, {"non-finite", "--learning_rate"}));
  EXPECT_TRUE(read_file(here_ / "run/checkpoint.safetensors") == saved);
}

TEST_F(FineTuning, ARunOfAnotherConfigIsNotOverwritten) {
  train("lora", "run", {"--max_train_steps", "1", "--validation_prompt", "a"});
  EXPECT_TRUE(fs::exists(here_ / "run/samples/step-1.mp4"));
  const auto outcome = run(training("lora", "run", {"--lora_rank", "4"}));
  EXPECT_EQ(outcome.status, 2);
  EXPECT_TRUE(contains_all(outcome.errors, {"--lora_rank 3, not 4", "--output_dir"}));
}

}  // namespace
}  // namespace upslope::test
