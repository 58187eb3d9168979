#include "upslope/io/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "upslope/core/error.h"
#include "upslope/io/descriptor.h"

namespace upslope {

MappedFile::MappedFile(const std::filesystem::path& path) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file)
    throw InputError("{} cannot be read: {}. Check the path, or download the file", path.string(), system_reason());
  struct stat status = {};
  require_input(fstat(file.number(), &status) == 0 && S_ISREG(status.st_mode), "{} is not a file. Check the path",
                path.string());
  require_input(status.st_size > 0, "{} is empty. Download it again", path.string());
  size_ = static_cast<size_t>(status.st_size);
  data_ = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.number(), 0);
  if (data_ == MAP_FAILED) throw Error("{} cannot be mapped: {}", path.string(), system_reason());
  if (text().starts_with("version https://git-lfs")) {
    munmap(data_, size_);
    throw InputError("{} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder", path.string());
  }
}

MappedFile::~MappedFile() { munmap(data_, size_); }

void MappedFile::evict(std::span<const std::byte> bytes) const {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const auto start = static_cast<size_t>(bytes.data() - this->bytes().data());
  madvise(static_cast<std::byte*>(data_) + (start / page * page), (start % page) + bytes.size(), MADV_DONTNEED);
}

}  // namespace upslope
