#include "console.h"

#include <fmt/format.h>

#include <cmath>
#include <cstdio>

#include "upslope/distributed/launched.h"

namespace upslope::cli {
namespace {

// This avoids fmt::print, which throws: a closed log must not end a long job.
void write_error_stream(const std::string& text) {
  if (launched_rank() == 0) std::fwrite(text.data(), 1, text.size(), stderr);
}

}  // namespace

std::string duration_text(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (seconds < 1) return fmt::format("{:.0f} ms", seconds * 1000);
  if (whole < 60) return fmt::format("{:.1f} s", seconds);
  if (whole < 3600) return fmt::format("{} min {:02} s", whole / 60, whole % 60);
  return fmt::format("{} h {:02} min", whole / 3600, whole / 60 % 60);
}

std::string bytes_text(size_t bytes) {
  const double mebibytes = static_cast<double>(bytes) / (1 << 20);
  if (mebibytes < 1) return fmt::format("{:.0f} KiB", std::ceil(mebibytes * 1024));
  return mebibytes < 1024 ? fmt::format("{:.0f} MiB", mebibytes) : fmt::format("{:.2f} GiB", mebibytes / 1024);
}

void Console::progress(Stage stage, double done, int64_t total) {
  constexpr std::array<std::string_view, stage_names.size()> units{"blocks", "layers", "steps", "frames"};
  const auto index = static_cast<size_t>(stage);
  if (done == 0) {
    stage_clock_ = {};
    ++rounds_[index];
  }
  const bool is_per_prompt = prompts_[index] > 1;
  draw(fmt::format("{:<7}{}", stage_names[index],
                   is_per_prompt ? fmt::format(" {}/{}", rounds_[index], prompts_[index]) : ""),
       done / static_cast<double>(total), fmt::format("{}/{} {}", static_cast<int64_t>(done), total, units[index]));
}

void Console::tally(std::string_view label, double share, std::string_view counts) {
  if (share == 0) stage_clock_ = {};
  draw(label, share, counts);
}

void Console::download(std::string_view file, uint64_t done, uint64_t total) {
  if (file != downloading_) stage_clock_ = {};
  downloading_ = file;
  if (done == 0 && total > 0) return;
  draw(file, done == total ? 1 : static_cast<double>(done) / static_cast<double>(total), bytes_text(total));
}

void Console::draw(std::string_view label, double share, std::string_view counts) {
  constexpr int bar_width = 20;
  if (is_quiet_) return;
  const double spent = stage_clock_.seconds();
  if (share > 0 && share < 1 && since_drawn_.seconds() < (is_terminal_ ? 0.1 : 2 + (spent / 20))) return;
  since_drawn_ = {};

  std::string line =
      fmt::format("{} [{:<{}}] {}", label, std::string(static_cast<size_t>(share * bar_width), '#'), bar_width, counts);
  if (share > 0) line += ", " + duration_text(spent);
  if (share > 0 && share < 1) line += fmt::format(", {} left", duration_text((spent / share) - spent));
  write_error_stream(is_terminal_ ? "\r" + line + "\x1b[K" : line);
  line_is_open_ = true;
  if (!is_terminal_ || share == 1) end_line();
}

void Console::say(std::string_view line) {
  end_line();
  write_error_stream(fmt::format("{}\n", line));
}

void Console::end_line() {
  if (line_is_open_) write_error_stream("\n");
  line_is_open_ = false;
}

}  // namespace upslope::cli
