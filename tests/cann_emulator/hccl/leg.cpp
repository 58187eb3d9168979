#include "cann_emulator/hccl/leg.h"

namespace cann_emulator {

Leg::Leg(const Group& group, Way way, int peer, const std::string& terms, Place place, size_t bytes)
    : socket_(way == Way::out ? group.peers[peer].to : group.peers[peer].from),
      way_(way),
      peer_(peer),
      place_(std::move(place)),
      bytes_(state().settings.dry_run ? 0 : bytes) {
  (terms + " (" + text(bytes) + " bytes)").copy(own_.data(), own_.size() - 1);
}

bool Leg::step() {
  const size_t before = said_ + heard_ + moved_;
  if (said_ < sizeof(Terms)) said_ += socket_.write(bytes_of(own_).subspan(said_));
  if (heard_ < sizeof(Terms)) heard_ += socket_.read(bytes_of(theirs_).subspan(heard_));
  if (is_agreed()) {
    require(own_ == theirs_, code::core_fault, "the ranks' calls differ: ", own_.data(), " meets rank ", peer_, "'s ",
            theirs_.data());
  }
  if (is_agreed() && moved_ < bytes_) {
    const std::span rest(place_.bytes() + moved_, bytes_ - moved_);
    moved_ += way_ == Way::out ? socket_.write(rest) : socket_.read(rest);
  }
  return said_ + heard_ + moved_ != before;
}

}  // namespace cann_emulator
