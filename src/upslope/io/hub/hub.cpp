#include "upslope/io/hub/hub.h"

#include <algorithm>
#include <array>

#include "upslope/core/environment.h"
#include "upslope/core/error.h"
#include "upslope/io/formats/byte_reader.h"
#include "upslope/io/hub/download.h"
#include "upslope/io/hub/licence.h"
#include "upslope/io/hub/needed_files.h"
#include "upslope/io/text/unicode.h"

namespace upslope {
namespace {

namespace fs = std::filesystem;

bool is_model_name(std::string_view name) {
  const size_t slash = name.find('/');
  return slash != std::string_view::npos && is_plain_name(name.substr(0, slash)) &&
         is_plain_name(name.substr(slash + 1)) && name.find("--") == std::string_view::npos;
}

/// Returns the reason why a cached copy cannot be used, or an empty string if it can.
std::string problem_with_cached(const fs::path& folder, const HubOptions& options) {
  const auto has = [&](const std::string& file) {
    std::error_code unreadable;
    return fs::is_regular_file(folder / file, unreadable);
  };
  const ModelContents contents{.name = folder, .folder = folder, .has = has, .fetch = [](const std::string&) {}};
  try {
    for (const std::string& file : needed_files(contents, options)) {
      if (!has(file)) return fmt::format("{} lacks {}", folder.string(), file);
    }
    return "";
  } catch (const InputError& error) {
    return error.what();
  }
}

/// Fetches only the header of a safetensors file. If that fails the result is empty, and the download will report the
/// cause.
Json header_of(const HubClient& client, const HubFile& file) {
  constexpr uint64_t largest = 16'000'000;
  struct Enough : std::exception {};
  std::string start;
  const auto length = [&] { return std::min(ByteReader(start).number<uint64_t>(), largest); };
  try {
    client.get(file.source, 0, [&](const HttpReply& /*reply*/, std::string_view bytes) {
      start += bytes;
      if (start.size() >= sizeof(uint64_t) && start.size() - sizeof(uint64_t) >= length()) throw Enough();
    });
    return Json::object();
  } catch (const Enough&) {
    try {
      return parse_json_object(std::string_view(start).substr(sizeof(uint64_t), length()), file.source);
    } catch (const InputError&) {
      return Json::object();
    }
  }
}

fs::path download_model(const Repository& repository, const HubOptions& options) {
  constexpr uint64_t largest_index = 16'000'000;
  const Revision revision = repository.latest();
  const HubClient& client = repository.client();
  if (const RestrictedLicence* licence = find_licence(client.model, options.families); licence && options.warn) {
    options.warn(fmt::format("{} is under {}", client.model, licence->terms));
  }
  const auto has = [&](const std::string& file) { return revision.files.contains(file); };
  const auto fetch = [&](const std::string& file) {
    require_input(revision.files.at(file).size <= largest_index,
                  "{} of {} is over the limit of {} bytes. Check --model", file, client.model, largest_index);
    download(client, revision, {file}, options.progress);
    if (file == "model_index.json" && options.check_index) options.check_index(Config(revision.folder / file));
  };
  const auto inspect = [&](const std::string& file, const Architecture& architecture) {
    const Json tensors = file.ends_with(".json")
                             ? read_json_object(revision.folder / file).value("weight_map", Json::object())
                             : header_of(client, revision.files.at(file));
    Names names;
    for (const auto& tensor : tensors.items()) names.insert(tensor.key());
    architecture.require_supported(names, fmt::format("{} of {}", file, client.model));
  };
  const ModelContents contents{
      .name = client.model, .folder = revision.folder, .has = has, .fetch = fetch, .inspect = inspect};
  download(client, revision, needed_files(contents, options), options.progress);
  repository.record(revision);
  return revision.folder;
}

/// Returns the repositories of a name on both hubs. The chosen hub's comes first.
std::array<std::unique_ptr<Repository>, 2> repositories_of(const std::string& name, const HubOptions& options) {
  std::array repositories{huggingface_repository(name), modelscope_repository(name)};
  if (options.hub == "modelscope") std::swap(repositories[0], repositories[1]);
  return repositories;
}

/// The names under which diffusers and PEFT save a LoRA.
constexpr std::array saved_lora_names{"pytorch_lora_weights.safetensors", "adapter_model.safetensors"};

std::string lora_among(Names files, const std::string& place) {
  for (const char* name : saved_lora_names) {
    if (files.contains(name)) return name;
  }
  std::erase_if(files, [](const std::string& file) { return !file.ends_with(".safetensors"); });
  require_input(files.size() == 1, "{} holds {} safetensors files. Give the LoRA's as weight_name", place,
                files.size());
  return *files.begin();
}

fs::path download_lora(const Repository& repository, const std::string& weight_name, const HubOptions& options) {
  const HubClient& client = repository.client();
  const Revision revision = repository.latest();
  const std::string file = weight_name.empty() ? lora_among(names_in(revision.files), client.model) : weight_name;
  require_input(revision.files.contains(file), "{} has no {}. Check weight_name", client.model, file);
  Names needed{file};
  const std::string config = fs::path(file).replace_filename("adapter_config.json");
  if (revision.files.contains(config)) needed.insert(config);
  download(client, revision, needed, options.progress);
  repository.record(revision);
  return revision.folder / file;
}

}  // namespace

fs::path find_lora(const std::string& name, const std::string& weight_name, const HubOptions& options) {
  std::error_code unreadable;
  if (fs::is_directory(name, unreadable)) {
    Names files;
    for (const auto& entry : fs::directory_iterator(name)) files.insert(entry.path().filename());
    return fs::path(name) / (weight_name.empty() ? lora_among(files, name) : weight_name);
  }
  if (fs::exists(name, unreadable)) {
    require_input(weight_name.empty() || fs::path(name).filename() == weight_name,
                  "{} is a file, and so holds no {}. Leave weight_name out", name, weight_name);
    return name;
  }
  require_input(is_model_name(name) && !name.ends_with(".safetensors"),
                "{} is no file or folder, nor a hub's name of the form ORG/NAME. Check the path", name);
  const auto repositories = repositories_of(name, options);
  for (const auto& repository : repositories) {
    for (const fs::path& folder : repository->cached_folders()) {
      // A cache may hold only some of a repository's files, so only its listing can say that one file is the only one.
      if (weight_name.empty() && is_offline() && fs::is_directory(folder, unreadable))
        return find_lora(folder, "", options);
      fs::path file = folder / (weight_name.empty() ? saved_lora_names[0] : weight_name);
      if (fs::is_regular_file(file, unreadable)) return file;
    }
  }
  require_input(!is_offline(), "{} is in no hub's cache, and HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE forbids a download",
                name);
  return download_lora(*repositories[0], weight_name, options);
}

fs::path find_model(const std::string& name, const HubOptions& options) {
  require_input(options.hub == "huggingface" || options.hub == "modelscope",
                "--hub is {:?}, but must be huggingface or modelscope", options.hub);
  if (std::error_code unreadable; fs::exists(name, unreadable)) return name;
  const fs::path ending = fs::path(name).extension();
  require_input(ending != ".safetensors" && ending != ".sft" && ending != ".gguf",
                "--model {} is no file. Check the path", name);
  require_input(is_model_name(name),
                "--model {} is not a folder, nor a hub's name of the form ORG/NAME. Check the path", name);

  const auto repositories = repositories_of(name, options);
  std::string problems;
  for (const auto& repository : repositories) {
    for (const fs::path& folder : repository->cached_folders()) {
      const std::string problem = problem_with_cached(folder, options);
      if (problem.empty()) return folder;
      problems += fmt::format(" ({})", problem);
    }
  }
  require_input(!is_offline(),
                "--model {} is not a folder, no hub's cache holds all of it{}, and HF_HUB_OFFLINE or "
                "TRANSFORMERS_OFFLINE forbids a download. Unset that, or name the model's folder",
                name, problems);
  try {
    return download_model(*repositories[0], options);
  } catch (const fs::filesystem_error& error) {
    throw InputError("{} cannot be written: {}. Make room there, or set {} to another folder", error.path1().string(),
                     error.code().message(), repositories[0]->client().cache_variable);
  }
}

}  // namespace upslope
