#include "upslope/io/pending_file.h"

#include <fcntl.h>

#include <climits>
#include <random>

#include "upslope/core/error.h"
#include "upslope/io/mapped_file.h"

namespace upslope {

namespace fs = std::filesystem;

namespace {

fs::path hidden_beside(const fs::path& path) {
  return path.parent_path() / fmt::format(".upslope-{:08x}.part", std::random_device()());
}

}  // namespace

PendingFile::PendingFile(const fs::path& path, std::string_view flag) {
  const auto refuse = [&](std::string_view reason) {
    return InputError("{} {} cannot be written: {}. Name a file in a folder that you may write to", flag, path.string(),
                      reason);
  };
  std::error_code error;
  path_ = fs::weakly_canonical(fs::absolute(path), error);  // A symbolic link is written through, not replaced.
  if (error) throw refuse(error.message());
  if (path_.filename().native().size() > NAME_MAX) throw refuse(system_reason(ENAMETOOLONG));
  if (fs::exists(path_, error)) {
    if (!fs::is_regular_file(path_, error)) throw refuse("it is not a plain file");
    if (access(path_.c_str(), W_OK) != 0) throw refuse(system_reason());
  }
  file_ = Descriptor(open(path_.parent_path().c_str(), O_TMPFILE | O_WRONLY | O_APPEND | O_CLOEXEC, 0666));
  temporary_ = fs::canonical("/proc/self", error) / "fd" / std::to_string(file_.number());
  if (file_ && access(temporary_.c_str(), W_OK) == 0) return;

  // Some file systems, such as NFS, lack O_TMPFILE, so a hidden file is used instead.
  temporary_ = hidden_beside(path_);
  file_ = Descriptor(open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_APPEND | O_CLOEXEC, 0666));
  if (!file_) throw refuse(system_reason());
}

PendingFile::~PendingFile() {
  if (file_ && has_name()) unlink(temporary_.c_str());
}

void PendingFile::write(std::string_view bytes) {
  if (!file_.write_all(bytes)) fail();
}

void PendingFile::commit() {
  std::error_code is_new;
  if (const auto old = fs::status(path_, is_new); !is_new) fs::permissions(temporary_, old.permissions(), is_new);
  if (fsync(file_.number()) != 0) fail();
  if (!has_name()) {
    const fs::path name = hidden_beside(path_);  // linkat cannot replace a file, so the link gets a hidden name first.
    if (linkat(AT_FDCWD, temporary_.c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) != 0) fail();
    temporary_ = name;
  }
  if (rename(temporary_.c_str(), path_.c_str()) != 0) fail();
  file_ = Descriptor();
}

bool PendingFile::commit_as_new(const fs::path& name) {
  path_.replace_filename(name);
  // Not every file system has a rename that refuses to replace, so an empty file claims the name.
  if (!Descriptor(open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666))) {
    if (errno != EEXIST) fail();
    return false;
  }
  try {
    commit();
  } catch (const Error&) {
    unlink(path_.c_str());
    throw;
  }
  return true;
}

void PendingFile::fail() const { throw Error("writing {} failed: {}", path_.string(), system_reason()); }

fs::path numbered(const fs::path& path, int64_t number) {
  if (number == 1) return path;
  return path.parent_path() / fmt::format("{}-{}{}", path.stem().string(), number, path.extension().string());
}

fs::path free_name(const fs::path& path) {
  int64_t number = 1;
  while (lexists(numbered(path, number))) ++number;
  return numbered(path, number);
}

void require_no_input(std::string_view flag, const fs::path& output, std::span<const fs::path> inputs) {
  if (!lexists(output)) return;
  for (const fs::path& input : inputs) {
    std::error_code unreadable;
    require_input(!fs::equivalent(output, input, unreadable),
                  "{} {} would replace {}, which this job reads. Name another file", flag, output.string(),
                  input.string());
  }
}

}  // namespace upslope
