#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "upslope/io/hub/client.h"

namespace upslope {

struct HubFile {
  uint64_t size;
  std::string checksum;           // SHA-256, or git's SHA-1 of a blob. Unchecked, as are the paths made from it
  std::string source;             // below the endpoint
  std::filesystem::path content;  // where the bytes go: in the model's folder, or a blob that is linked from there
  std::filesystem::path lock;     // the one that the hub's own client takes
};

/// A model as a hub has it now.
struct Revision {
  std::filesystem::path folder;
  std::map<std::string, HubFile> files{};
};

/// One model's place on a hub and in that hub's cache.
class Repository {
 public:
  explicit Repository(HubClient client) : client_(std::move(client)) {}
  virtual ~Repository() = default;

  const HubClient& client() const { return client_; }
  /// Those that exist, whole or not.
  virtual std::vector<std::filesystem::path> cached_folders() const = 0;
  Revision latest() const;
  /// Makes a downloaded revision the one that the cache gives.
  virtual void record(const Revision& /*revision*/) const {}

 protected:
  /// May throw what reading a reply of the wrong form throws.
  virtual Revision list() const = 0;

 private:
  HubClient client_;
};

std::unique_ptr<Repository> huggingface_repository(const std::string& model);
std::unique_ptr<Repository> modelscope_repository(const std::string& model);

/// The path in a variable, or else `otherwise`, with a leading ~ expanded.
std::filesystem::path path_from(const char* variable, const std::filesystem::path& otherwise);

bool is_hexadecimal(std::string_view text, size_t digits);

}  // namespace upslope
