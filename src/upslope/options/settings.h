#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "upslope/options/option.h"
#include "upslope/options/shortcuts.h"

namespace upslope {

enum class Solver : uint8_t { unipc, euler, lcm, dpm };
inline constexpr std::array<std::string_view, 4> solver_names{"unipc", "euler", "lcm", "dpm++"};
constexpr std::string_view format_as(Solver solver) { return solver_names[static_cast<size_t>(solver)]; }

/// The settings that decide a job's result, under the names of their flags. Each has a row in shared_options().
struct Settings {
  std::vector<std::string> prompt{};
  std::string negative_prompt{};
  uint64_t seed = 42;  // Prompt i gets seed + i.
  int64_t height = 480;
  int64_t width = 832;
  int64_t num_frames = 81;
  int64_t fps = 16;
  int64_t num_inference_steps = 50;
  double guidance_scale = 5;
  std::optional<double> flow_shift{};  // Model::fit fills this in if it is unset.
  Solver sampler = Solver::unipc;
  std::vector<float> timesteps{};  // Custom timesteps replace the scheduler's own.
  int64_t max_sequence_length = 512;
  std::optional<double> strength{};  // This is set if, and only if, the job starts from a picture or a clip.
  Shortcuts shortcuts{};
  Json family = Json::object();  // Holds the family's own options that are set.
  /// The number of pictures or clips that each of the job's inputs has. It follows from the inputs, and has no row.
  std::map<std::string, int64_t> input_counts{};

  int64_t count_of(const std::string& input) const { return input_counts.contains(input) ? input_counts.at(input) : 0; }
  /// Returns the settings for `count` prompts from `first` on, with their seeds unchanged.
  Settings part(size_t first, size_t count) const;
};

using SettingsTable = OptionTable<Settings>;

/// The options that every model takes.
const SettingsTable& shared_options();

/// Returns the shared options that set a clip's size.
inline SettingsTable size_options() { return shared_options().in(groups::size); }

/// Throws an OptionError if a value is outside its limits, or two values contradict each other.
void require_valid(const Settings& settings);
void require_valid(const Shortcuts& shortcuts);

/// Writes the settings as a job's record holds them. One prompt is written as text, and several as a list.
void to_json(Json& json, const Settings& settings);
/// Writes only the shortcuts that differ from the defaults.
void to_json(Json& json, const Shortcuts& shortcuts);

/// Returns the flags that ask for these shortcuts, with lists cut short. The result is empty if no shortcut is on.
std::string flags_for(const Shortcuts& shortcuts);

/// A setting that only some families have. Its value is kept in Settings::family.
template <class T>
struct FamilySetting {
  const char* name;

  std::optional<T> of(const Settings& settings) const {
    return settings.family.contains(name) ? std::optional(settings.family[name].template get<T>()) : std::nullopt;
  }

  void set(Settings& settings, const std::optional<T>& value) const {
    settings.family.erase(name);
    if (value) settings.family[name] = *value;
  }

  Member<Settings> member() const {
    return {ValueType::of<T>(), [*this](const Settings& settings) { return settings.family.value(name, Json()); },
            [*this](Settings& settings, const Json& value) {
              set(settings, value.is_null() ? std::nullopt : std::optional(value.get<T>()));
            }};
  }
};

}  // namespace upslope
