#include "upslope/sampling/host_conditioning.h"

#include "upslope/core/copy.h"
#include "upslope/io/host_threads.h"
#include "upslope/parallel/host_values.h"

namespace upslope {
namespace {

struct Downloaded final : HostMemory {
  explicit Downloaded(size_t size) : bytes(size) {}
  HostBuffer<std::byte> bytes;
};

/// A 16-bit tensor keeps its type, which halves the bytes to move and to cache.
Weight download(const Tensor& x) {
  const Tensor plain = contiguous(is_floating(x.dtype()) ? x : cast(x, DType::f32));
  const auto memory = std::make_shared<Downloaded>(plain.bytes());
  std::byte* const data = memory->bytes.span().data();
  if (plain.count() > 0) x.device().stream().download(data, plain.data(), plain.bytes());
  return {plain.spec(), data, memory};
}

}  // namespace

HostConditioning to_host(const Conditioning& conditioning) {
  HostConditioning on_host;
  for (const auto& [key, x] : conditioning) on_host.emplace(key, download(x));
  return on_host;
}

Conditioning to_device(const HostConditioning& conditioning, Device& device) {
  Conditioning on_device;
  for (const auto& [key, x] : conditioning) on_device[key] = x.upload(device, DType::f32);
  return on_device;
}

HostConditioning from_first_rank(const HostConditioning& conditioning, Communicator& group, Device& device) {
  std::vector<std::string> keys;
  for (const auto& entry : conditioning) keys.push_back(entry.first);
  HostConditioning received;
  for (const std::string& key : broadcast_from(0, keys, group, device)) {
    const auto own = conditioning.contains(key) ? std::optional(conditioning.at(key)) : std::nullopt;
    if (const auto x = broadcast_from(0, own, group, device)) received.emplace(key, *x);
  }
  return received;
}

}  // namespace upslope
