#include "upslope/core/tuning.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <fstream>
#include <utility>

#include "upslope/core/environment.h"
#include "upslope/core/error.h"

namespace upslope {
namespace {

constexpr std::string_view tuning_header = "upslope-tuning 1";
constexpr std::array<std::string_view, 3> choice_names{"off", "on", "wrong"};

std::filesystem::path tuning_file(std::string name) {
  std::ranges::replace_if(name, [](unsigned char c) { return std::isalnum(c) == 0 && c != '.'; }, '-');
  const std::filesystem::path cache = user_folder("XDG_CACHE_HOME", ".cache");
  return cache.empty() ? cache : cache / "upslope/tuning" / (name + ".txt");
}

}  // namespace

std::string_view format_as(Tuning::Choice choice) { return choice_names.at(static_cast<size_t>(choice)); }

Tuning::Tuning(std::string_view system) : file_(tuning_file(std::string(system))) {
  std::ifstream lines(file_);
  if (!lines) return;
  const auto require_format = [&](bool holds) {
    require_input(holds, "{} is not in the format '{}'. Delete it, and run `upslope tune` again", file_.string(),
                  tuning_header);
  };
  std::string line;
  require_format(std::getline(lines, line) && line == tuning_header);
  while (std::getline(lines, line)) {
    const size_t space = line.rfind(' ');
    const auto* choice = std::ranges::find(choice_names, line.substr(space + 1));
    require_format(space != std::string::npos && choice != choice_names.end());
    choices_[line.substr(0, space)] = static_cast<Choice>(choice - choice_names.begin());
  }
}

bool Tuning::takes(const Path& path, DType dtype) {
  const std::string name = fmt::format("{} {}", path.name, dtype);
  const std::scoped_lock lock(mutex_);
  asked_.try_emplace(name, path);
  const auto found = choices_.find(name);
  return found == choices_.end() ? path.is_default : found->second == Choice::on;
}

std::map<std::string, Path> Tuning::take_asked() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(asked_, {});
}

std::map<std::string, Tuning::Choice> Tuning::choices() const {
  const std::scoped_lock lock(mutex_);
  return choices_;
}

void Tuning::choose(const std::string& name, Choice choice) {
  const std::scoped_lock lock(mutex_);
  choices_[name] = choice;
}

std::string Tuning::text() const {
  std::string text = fmt::format("{}\n", tuning_header);
  for (const auto& [name, choice] : choices()) text += fmt::format("{} {}\n", name, choice);
  return text;
}

}  // namespace upslope
