#pragma once

#include <regex>

#include "cli/program.h"
#include "upslope/io/json.h"

namespace upslope::test {

/// Runs the program on the emulator, with no tuned choices but its own.
class EmulatedAscend : public Program {
 protected:
  static std::string home(const std::string& layout = "cann_emulator") {
    return "ASCEND_HOME_PATH=" + (install_root() / layout).string();
  }

  /// The operator folder is one of several in the variable, as the mindiesd package sets it.
  static std::string with_mindiesd() {
    return "ASCEND_CUSTOM_OPP_PATH=/nowhere:" + (install_root() / "cann_emulator/opp").string() + ":";
  }

  Words emulated(const Words& variables = {}) const {
    return Words{home(), "XDG_CACHE_HOME=" + cache_.path().string()} + variables;
  }

  /// Runs a command that must succeed, and returns its --json output.
  Json json_of(const Words& arguments, const Words& variables = {}) const {
    const auto outcome = run(arguments + Words{"--device", "npu", "--json"}, emulated(variables));
    EXPECT_EQ(outcome.status, 0) << outcome.errors;
    EXPECT_EQ(outcome.errors.find("aclFinalize"), std::string::npos);
    return Json::parse(outcome.output);
  }

  /// Runs other tests of this suite, which must neither fail nor skip. Those that need a download are left out.
  void expect_to_pass(const std::string& filter, const Words& variables) const {
    const Words tests{install_root() / "bin/upslope_tests", "--gtest_brief", "--gtest_filter=" + filter + "-*FlanT5*"};
    const auto outcome = Subprocess(Words{"env"} + emulated(variables) + tests).finish();
    // CTest reports a test as skipped if it prints GoogleTest's skip marker, even when it fails.
    const std::string output = std::regex_replace(outcome.output, std::regex("SKIPPED"), "passed over");
    EXPECT_EQ(outcome.status, 0) << output << outcome.errors;
    EXPECT_EQ(output.find("] 0 tests"), std::string::npos) << output;
    EXPECT_EQ(output.find("passed over"), std::string::npos) << output;
  }

  void expect_refusal(const Words& variables, const Words& message) const {
    const auto outcome = run(quick({"--prompt", "x", "--device", "npu", "--output", "a.png"}), emulated(variables));
    EXPECT_EQ(outcome.status, 2) << outcome.errors;
    EXPECT_TRUE(contains_all(outcome.errors, message));
    EXPECT_EQ(outcome.errors.find("aclFinalize"), std::string::npos);
    EXPECT_EQ(here_.names(), Words());
  }

  Scratch cache_;
};

inline constexpr const char* as_950 = "CANN_EMULATOR_SOC=Ascend950PR_9599";

}  // namespace upslope::test
