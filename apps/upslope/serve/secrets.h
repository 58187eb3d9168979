#pragma once

#include <string>
#include <string_view>

namespace upslope::serve {

/// 128 bits that nobody can guess, in hexadecimal.
std::string random_token();

/// The time that it takes does not tell how much of a guess is right. Nothing matches an empty secret.
bool is_same_secret(std::string_view guess, std::string_view secret);

/// A message for a client: of each absolute path, only the file's name is left.
std::string without_folders(std::string message);

}  // namespace upslope::serve
