#pragma once

#include <sys/types.h>

#include <string>
#include <string_view>
#include <vector>

#include "upslope/io/descriptor.h"

namespace upslope {

/// Another program, started without a shell and killed if it is still running when this goes.
class Subprocess {
 public:
  /// The program can read `attachment` as /dev/fd/3. Throws std::system_error where it does not start.
  explicit Subprocess(std::vector<std::string> command, std::string_view attachment = {});
  Subprocess(const Subprocess&) = delete;
  Subprocess& operator=(const Subprocess&) = delete;
  ~Subprocess();

  /// To its standard input. False once it has stopped reading.
  [[nodiscard]] bool send(std::string_view bytes);

  struct Outcome {
    int status;  // as a shell gives it: 128 plus the signal, if one ended the program
    std::string output;
    std::string errors;
  };

  /// Ends its input, and waits for it.
  Outcome finish();

  pid_t id() const { return id_; }
  std::string errors_so_far() const;

 private:
  Descriptor input_;
  Descriptor output_;
  Descriptor errors_;
  pid_t id_ = 0;
};

}  // namespace upslope
