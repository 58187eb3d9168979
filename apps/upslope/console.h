#pragma once

#include <unistd.h>

#include <string>

#include "upslope/core/stopwatch.h"
#include "upslope/options/listener.h"

namespace upslope::cli {

/// Prints progress and notes on standard error: one line redrawn on a terminal, and a line every few seconds in a log.
/// Only rank 0 prints.
class Console final : public Listener {
 public:
  /// A quiet console prints only warnings.
  explicit Console(bool is_quiet = false) : is_quiet_(is_quiet) {}
  Console(const Console&) = delete;
  Console& operator=(const Console&) = delete;
  ~Console() override { end_line(); }

  void progress(Stage stage, double done, int64_t total) override;
  void note(std::string_view message) override {
    if (!is_quiet_) say(message);
  }
  void warn(const Message& message) override { say("upslope: warning: " + message.text()); }
  /// Prints a line, even on a quiet console.
  void say(std::string_view line);
  /// Draws a progress bar for the caller's own work. Its clock starts at a share of 0.
  void tally(std::string_view label, double share, std::string_view counts);
  void download(std::string_view file, uint64_t done, uint64_t total);

  /// With several prompts, the bars also show the current prompt's number.
  void set_prompts(int64_t denoised, int64_t decoded) {
    prompts_ = {1, 1, denoised, decoded};
    rounds_ = {};
  }

 private:
  void draw(std::string_view label, double share, std::string_view counts);
  void end_line();

  bool is_quiet_;
  bool is_terminal_ = isatty(STDERR_FILENO) != 0;
  bool line_is_open_ = false;
  Stopwatch stage_clock_;
  Stopwatch since_drawn_;
  std::string downloading_;
  std::array<int64_t, stage_names.size()> prompts_{};
  std::array<size_t, stage_names.size()> rounds_{};
};

/// Formats a duration as "840 ms", "12.3 s", "4 min 05 s" or "2 h 10 min".
std::string duration_text(double seconds);

std::string bytes_text(size_t bytes);

}  // namespace upslope::cli
