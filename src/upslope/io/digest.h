#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

namespace upslope {

// A digest tells whether contents are the same as before. It is no defence against a forged file.

/// XXH3's 128 bits in hexadecimal, as `xxhsum -H2` prints them.
std::string digest_of(std::span<const std::byte> bytes);

inline std::string digest_of_text(std::string_view text) { return digest_of(std::as_bytes(std::span(text))); }

/// The same, of a whole file.
std::string digest_of_file(const std::filesystem::path& path);

/// The digest of a file of up to 64 MiB. That of a larger one covers its size and 16 MiB, spread evenly over it, so
/// that naming a model does not mean reading it. Training a model changes every tensor, and so this too.
std::string fingerprint_of_file(const std::filesystem::path& path);

}  // namespace upslope
