#include "upslope/io/digest.h"

#include <fmt/format.h>

#include <vector>

#include "upslope/io/mapped_file.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace upslope {

std::string digest_of(std::span<const std::byte> bytes) {
  const XXH128_hash_t digest = XXH3_128bits(bytes.data(), bytes.size());
  return fmt::format("{:016x}{:016x}", digest.high64, digest.low64);
}

std::string digest_of_file(const std::filesystem::path& path) { return digest_of(MappedFile(path).bytes()); }

std::string fingerprint_of_file(const std::filesystem::path& path) {
  constexpr size_t samples = 1024;
  constexpr size_t sample_size = size_t{1} << 16;
  const MappedFile file(path);
  const std::span<const std::byte> bytes = file.bytes();
  if (bytes.size() <= samples * sample_size) return digest_of(bytes);
  std::string digests = std::to_string(bytes.size());
  for (size_t i = 0; i < samples; ++i) {
    digests += digest_of(bytes.subspan((bytes.size() - sample_size) * i / (samples - 1), sample_size));
  }
  return digest_of(std::as_bytes(std::span(digests)));
}

}  // namespace upslope
