#include "job_lines.h"

#include <fmt/ranges.h>

#include <cmath>
#include <set>

#include "command.h"
#include "result_flags.h"
#include "upslope/engine/input_flags.h"
#include "upslope/engine/model_flags.h"
#include "upslope/engine/shortcut_flags.h"
#include "upslope/io/media/clip_writer.h"
#include "upslope/io/text/lines.h"
#include "upslope/options/suggestion.h"

namespace upslope::cli {
namespace {

constexpr const char* json_space = " \t";

/// Parses JSON that is no deeper than a list of jobs, and in which no object has a key twice.
Json parse_jobs(const std::string& text, const std::string& place) {
  constexpr int deepest = 4;
  std::set<std::string> keys;
  size_t objects = 0;
  const auto check = [&](int depth, Json::parse_event_t event, const Json& value) {
    require_input(depth <= deepest, "{} nests too deeply. Give each setting as text, a number or a list", place);
    if (event == Json::parse_event_t::object_start || event == Json::parse_event_t::object_end) keys.clear();
    objects += event == Json::parse_event_t::object_start ? 1 : 0;
    require_input(objects <= most_batch_results, "{} has over {} jobs. Split it", place, most_batch_results);
    if (event == Json::parse_event_t::key)
      require_input(keys.insert(value).second, "{} has {} twice in one job. Give it once", place, excerpt(value));
    return true;
  };
  try {
    return Json::parse(text, check);
  } catch (const Json::exception& error) {
    // The parser's message opens with its own code, and takes a single line for line 1.
    const std::string_view reason = error.what();
    const size_t start = reason.find(text.find('\n') == std::string::npos ? "column" : "line");
    throw InputError(R"({} is not valid JSON ({:.200}). Write each job on one line, as in {{"prompt": "a cat"}})",
                     place, reason.substr(start == std::string_view::npos ? reason.find(' ') + 1 : start));
  }
}

std::string word_for(const Flag& flag, const Json& value) {
  if (value.is_string()) {
    require_option(value.get_ref<const std::string&>().find('\0') == std::string::npos,
                   "{} has a NUL character. Take it out", Field{flag.name});
    return value;
  }
  const bool takes_text = flag.value == "TEXT" || flag.value.starts_with("FILE");
  require_option(value.is_number() && !takes_text, "{} is {}, but must be {}", Field{flag.name}, excerpt(value),
                 takes_text ? "text in quotes" : "a number or a word");
  // Tables that are saved as JSON write whole numbers as 20.0.
  const auto number = value.get<double>();
  const bool is_whole = value.is_number_float() && std::abs(number) < 0x1p53 && number == std::floor(number);
  return is_whole ? fmt::format("{:.0f}", number) : value.dump();
}

std::vector<std::string> words_for(const Flag& flag, const Json& value) {
  if (flag.takes == Flag::Takes::nothing) {
    if (value == true || value == "true") return {""};
    require_option(value == false || value == "false", "{} is {}, but must be true or false", Field{flag.name},
                   excerpt(value));
    return {};
  }
  if (flag.takes == Flag::Takes::one || !value.is_array()) return {word_for(flag, value)};
  std::vector<std::string> words;
  for (const Json& each : value) words.push_back(word_for(flag, each));
  return words;
}

[[noreturn]] void refuse_key(const std::string& key, const Flags& allowed) {
  require_input(!has_flag(generate_command().flags, key),
                "{0} cannot change from line to line. Give --{0} on the command line", key);
  throw InputError("{:.80?} is no setting. {}The keys are the flags of `upslope generate --help`", key,
                   did_you_mean(flag_meant_by(key, allowed)));
}

JobLine job_line(const Json& job, std::string place, const std::filesystem::path& folder) {
  static const Flags allowed = without(with_short_names(result_flags() + shortcut_flags() + lora_flags()), {"o"});
  static const Flags inputs = input_flags() + lora_flags() + Flags{{"magcache"}};
  JobLine line{.place = std::move(place)};
  require_input(job.is_object() || job.is_string(), R"({} is {}, but must be an object such as {{"prompt": "a cat"}})",
                line.place, excerpt(job));
  const Json settings = job.is_object() ? job : Json{{"prompt", job}};
  try {
    for (const auto& [key, value] : settings.items()) {
      if (value.is_null()) continue;
      std::string name = key;
      std::ranges::replace(name, '-', '_');
      const auto flag = std::ranges::find(allowed, name, &Flag::name);
      if (flag == allowed.end()) refuse_key(name, allowed);
      require_input(!line.values.contains(name), "{} is there twice. Give it once", name);
      std::vector<std::string>& words = line.values[name];
      words = words_for(*flag, value);
      if (has_flag(inputs, name)) {
        for (std::string& word : words) word = folder / word;
      }
    }
    line.typed = expand_short_names(line.values);
  } catch (const OptionError& error) {
    throw InputError("{}: {}", line.place, error.message().spelled(std::identity()));
  } catch (const InputError& error) {
    throw InputError("{}", line.about(error.what()));
  }
  return line;
}

}  // namespace

std::string JobLine::about(const Message& message) const {
  return place + ": " + message.spelled([&](const std::string& flag) {
    if (typed.contains(flag)) return typed.at(flag);
    return values.contains(flag) ? flag : dashed(flag);
  });
}

bool has_job_lines(const std::filesystem::path& file) {
  const std::string ending = ending_of(file);
  return ending == ".jsonl" || ending == ".ndjson" || ending == ".json";
}

std::vector<JobLine> read_job_lines(const std::filesystem::path& file) {
  const std::vector<std::string> lines = read_lines(file, "--prompt_file");
  const auto has_text = [](const std::string& line) { return line.find_first_not_of(json_space) != std::string::npos; };
  const auto first = std::ranges::find_if(lines, has_text);
  std::vector<JobLine> jobs;
  const auto add = [&](const Json& job, const std::string& place) {
    require_input(jobs.size() < most_batch_results, "--prompt_file {} has over {} jobs. Split it", file.string(),
                  most_batch_results);
    jobs.push_back(job_line(job, place, file.parent_path()));
  };

  const std::string opening = first == lines.end() ? "" : first->substr(first->find_first_not_of(json_space));
  if (opening.starts_with('[') || (opening.starts_with('{') && !has_text(opening.substr(1)))) {
    const Json whole = parse_jobs(fmt::to_string(fmt::join(lines, "\n")), "--prompt_file " + file.string());
    for (const Json& job : whole.is_array() ? whole : Json::array({whole}))
      add(job, fmt::format("item {} of {}", jobs.size() + 1, file.string()));
  } else {
    for (size_t i = 0; i < lines.size(); ++i) {
      if (!has_text(lines[i])) continue;
      const std::string place = fmt::format("line {} of {}", i + 1, file.string());
      add(parse_jobs(lines[i], place), place);
    }
  }
  require_input(!jobs.empty(), R"(--prompt_file {} holds no job. Put one on each line, as in {{"prompt": "a cat"}})",
                file.string());
  return jobs;
}

}  // namespace upslope::cli
