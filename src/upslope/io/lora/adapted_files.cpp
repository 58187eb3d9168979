#include "upslope/io/lora/adapted_files.h"

#include "upslope/io/checkpoint.h"
#include "upslope/io/host_threads.h"
#include "upslope/io/lora/apply.h"
#include "upslope/io/lora/lora_file.h"
#include "upslope/io/mapped_file.h"

namespace upslope {
namespace {

template <class Value, class Read>
const Value& read_once(std::map<std::string, Value>& known, const std::string& name, const Read& read) {
  const auto found = known.find(name);
  return found != known.end() ? found->second : known.emplace(name, read()).first->second;
}

/// A trainer may write over a LoRA's file while it is in use, which would change or truncate a mapping of it.
struct FileCopy final : HostMemory {
  explicit FileCopy(const MappedFile& file) : bytes(file.bytes().size()) { parallel_copy(file.bytes(), bytes.span()); }
  std::string_view text() const { return {reinterpret_cast<const char*>(bytes.span().data()), bytes.span().size()}; }
  HostBuffer<std::byte> bytes;
};

size_t count_lora_tensors(const Component& component) {
  size_t count = 0;
  for (const auto& [name, weight] : component.weights) count += weight.lora_tensors.size();
  return count;
}

}  // namespace

struct AdaptedFiles::Shared {
  const Component& component(const std::string& of) {
    return read_once(components, of, [&] { return base->component(of); });
  }

  std::shared_ptr<const ModelFiles> base;
  KnownFamilies families;
  size_t family = find_family(families, base->index());
  std::string name = base->name();
  std::vector<std::filesystem::path> files = base->files();
  Components components{};
  std::map<std::string, Config> configs{};
  std::map<std::string, Tokenizer> tokenizers{};
  std::map<std::string, std::shared_ptr<WeightSource>> weights{};
};

AdaptedFiles::AdaptedFiles(std::shared_ptr<const ModelFiles> base, KnownFamilies families)
    : shared_(std::make_shared<Shared>(Shared{std::move(base), std::move(families)})) {}

std::shared_ptr<const LoraFile> AdaptedFiles::read(const std::filesystem::path& lora) const {
  const auto copy = std::make_shared<FileCopy>(MappedFile(lora));
  const std::vector<LoraAlias>& aliases = shared_->families[shared_->family].tables.lora_aliases;
  return std::make_shared<LoraFile>(read_lora(read_tensor_file(copy->text(), lora, copy), lora, aliases));
}

AdaptedFiles AdaptedFiles::with(std::span<const ModelRequest::Lora> loras) const {
  AdaptedFiles made(shared_);
  for (ModelRequest::Lora lora : loras) {
    if (!lora.contents) lora.contents = read(lora.file);
    Names named{lora.transformer};
    for (const LoraUpdate& update : lora.contents->updates)
      named.insert(update.components.begin(), update.components.end());
    for (const std::string& name : replaceable_components) {
      if (named.contains(name) && has(name)) made.adapted_.try_emplace(name, shared_->component(name));
    }
    if (const auto warning = apply_lora(lora, shared_->families, shared_->family, made.adapted_))
      made.lora_warnings_.push_back(*warning);
    made.loras_.push_back(lora.source());
  }
  std::erase_if(made.adapted_, [&](const auto& entry) {
    return count_lora_tensors(entry.second) == count_lora_tensors(shared_->component(entry.first));
  });
  return made;
}

std::string AdaptedFiles::name() const { return shared_->name; }

Config AdaptedFiles::index() const { return shared_->base->index(); }

bool AdaptedFiles::has(const std::string& component) const { return shared_->base->has(component); }

Config AdaptedFiles::config(const std::string& component) const {
  return read_once(shared_->configs, component, [&] { return shared_->base->config(component); });
}

std::shared_ptr<WeightSource> AdaptedFiles::weights(const std::string& name) const {
  const auto open = [&] {
    Component opened = component(name);
    return std::make_shared<Checkpoint>(std::move(opened.weights), opened.config.origin());
  };
  return adapted_.contains(name) ? open() : read_once(shared_->weights, name, open);
}

Component AdaptedFiles::component(const std::string& name) const {
  return adapted_.contains(name) ? adapted_.at(name) : shared_->component(name);
}

Tokenizer AdaptedFiles::tokenizer(const std::string& component) const {
  return read_once(shared_->tokenizers, component, [&] { return shared_->base->tokenizer(component); });
}

std::vector<std::string> AdaptedFiles::warnings() const {
  std::vector<std::string> all = shared_->base->warnings();
  all.insert(all.end(), lora_warnings_.begin(), lora_warnings_.end());
  return all;
}

std::vector<ModelSource> AdaptedFiles::sources() const {
  std::vector<ModelSource> all = shared_->base->sources();
  all.insert(all.end(), loras_.begin(), loras_.end());
  return all;
}

std::vector<std::filesystem::path> AdaptedFiles::files() const { return shared_->files; }

}  // namespace upslope
