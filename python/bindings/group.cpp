#include "group.h"

#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstdlib>

#include "caller.h"
#include "upslope/core/copy.h"
#include "upslope/core/error.h"
#include "upslope/parallel/device_transport.h"
#include "upslope/parallel/host_transport.h"
#include "upslope/parallel/launched.h"
#include "upslope/parallel/links_module.h"

namespace upslope::python {
namespace {

/// The messages of upslope._groups.Links, which are Gloo's. They move by themselves but cannot be asked whether they
/// have, so asking waits.
class GlooLinks final : public HostLinks {
 public:
  GlooLinks(nb::object links, int rank, int size) : links_(std::move(links)), rank_(rank), size_(size) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  void close() override {}

  std::unique_ptr<Request> send(std::span<const std::byte> bytes, int peer, int tag) override {
    return start("send", {const_cast<std::byte*>(bytes.data()), bytes.size()}, peer, tag);
  }
  std::unique_ptr<Request> receive(std::span<std::byte> bytes, int peer, int tag) override {
    return start("receive", bytes, peer, tag);
  }

 private:
  struct Message final : Request {
    bool is_done() override {
      if (!work) return true;
      const nb::gil_scoped_acquire gil;
      nb::handle(static_cast<const PyObject*>(work.get())).attr("wait")();
      work.reset();
      return true;
    }

    std::shared_ptr<const void> work;
  };

  std::unique_ptr<Request> start(const char* verb, std::span<std::byte> bytes, int peer, int tag) {
    const nb::gil_scoped_acquire gil;
    const nb::object memory =
        nb::steal(PyMemoryView_FromMemory(reinterpret_cast<char*>(bytes.data()), std::ssize(bytes), PyBUF_WRITE));
    auto message = std::make_unique<Message>();
    message->work = hold(links_.attr(verb)(memory, peer, tag));
    return message;
  }

  nb::object links_;
  int rank_;
  int size_;
};

Group* group_on(HostLinks& links) { return new Group(HostGroup(*new Switchboard(links))); }

Group* launched_group() {
  if (launched_ranks() <= 1) return new Group();
  HostLinks& links = links_module().join();
  require_input(links.size() == launched_ranks(), "MPI finds {} of the {} ranks. Launch them with Open MPI 5 or PMIx",
                links.size(), launched_ranks());
  // A rank that fails must not wait for the others: its launcher ends them.
  on_exit([](int status, void* joined) { status == 0 ? static_cast<HostLinks*>(joined)->close() : void(); }, &links);
  return group_on(links);
}

bool each_has_its_own_card(HostGroup& ranks, Platform& platform, const Device& device) {
  std::array<char, HOST_NAME_MAX + 128> own{};
  gethostname(own.data(), HOST_NAME_MAX);
  platform.device_identity(device_index(device.name()).value_or(0)).copy(&own[HOST_NAME_MAX + 1], 126);
  auto cards = ranks.gather(own);
  std::ranges::sort(cards);
  return std::ranges::adjacent_find(cards) == cards.end();
}

const Bindings group_bindings([](nb::module_& module) {
  constexpr auto lasts = nb::rv_policy::reference;
  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
  nb::class_<Group>(module, "Group", "Ranks that compute together. See upslope.world().")
      .def_prop_ro("rank", &Group::rank)
      .def_prop_ro("size", &Group::size)
      .def("split", &Group::split, nb::arg("colour"), lasts, WithoutGil(),
           "The ranks that name the same colour, in their order here. Every rank calls it.")
      .def_static(
          "from_torch",
          [](nb::handle group) { return nb::module_::import_("upslope._groups").attr("from_torch")(group); },
          nb::arg("process_group").none(), nb::sig("def from_torch(process_group: object) -> Group"),
          "The ranks of a torch.distributed group; None is its default one.")
      .def("__deepcopy__", [](nb::handle group, nb::handle /*memo*/) { return nb::borrow(group); });
  module.def("launched_group", launched_group, lasts, WithoutGil());
  module.def(
      "linked_group",
      [](nb::object links, int rank, int size) { return group_on(*new GlooLinks(std::move(links), rank, size)); },
      lasts);
  module.def("sum_over", [](Group* group) {
    return Function{"sum_over", [group](const Tensors& in) {
                      const Tensor sum(in.at(0).spec(), in[0].device());
                      copy(in[0], sum);
                      group->on(sum.device()).all_reduce(sum).wait();
                      return Tensors{sum};
                    }};
  });
});

}  // namespace

Communicator& Group::on(Device& device) {
  std::unique_ptr<Communicator>& communicator = communicators_[&device];
  if (communicator) return *communicator;
  if (!ranks_) return *(communicator = std::make_unique<LoneRank>());
  Platform& platform = open_platform(device.name().substr(0, device.name().find(':')));
  if (each_has_its_own_card(*ranks_, platform, device)) {
    communicator = device_transport(platform, device, ranks_->split(0), std::make_shared<DeviceTraffic>());
  }
  if (!communicator) communicator = host_transport(ranks_->part(0));
  return *communicator;
}

Group* Group::split(int colour) { return ranks_ ? new Group(ranks_->part(colour)) : this; }

}  // namespace upslope::python
