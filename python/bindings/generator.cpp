#include "upslope/generator.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "module.h"
#include "upslope/io/hub/hub.h"
#include "upslope/models/registry.h"

namespace upslope::python {
namespace {

using FlagList = std::vector<std::pair<std::string, std::string>>;
using Pixels = nb::ndarray<const uint8_t, nb::ndim<3>, nb::c_contig, nb::device::cpu>;
using Floats = nb::ndarray<const float, nb::c_contig, nb::device::cpu>;

/// Each callback also checks Python's signals, so that Ctrl-C stops the work.
Generator::Callbacks callbacks_of(nb::handle listener) {
  const auto relay = [listener](const char* method) {
    return [listener, method](auto... values) {
      const nb::gil_scoped_acquire gil;
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
      listener.attr(method)(values...);
    };
  };
  Generator::Callbacks callbacks{relay("progress"), relay("step"), relay("warning")};
  if (listener.attr("noise").is_none()) return callbacks;
  const auto draws = [listener](bool is_of_vae) {
    return [listener, is_of_vae](int64_t prompt, int64_t draw, std::span<float> values) {
      const nb::gil_scoped_acquire gil;
      const nb::object drawn = listener.attr("noise")(prompt, draw, values.size(), is_of_vae);
      if (drawn.is_none()) return;
      const auto array = nb::cast<Floats>(drawn);
      std::copy_n(array.data(), std::min(array.size(), values.size()), values.begin());
    };
  };
  callbacks.noise = draws(false);
  callbacks.vae_noise = draws(true);
  return callbacks;
}

Generator::Result generate_with(Generator& generator, const FlagList& flags, nb::handle listener,
                                const std::vector<std::pair<std::string, Pixels>>& pictures,
                                const std::optional<Floats>& latents) {
  Generator::Images images;
  for (const auto& [name, pixels] : pictures)
    images.insert({name, {pixels.shape_ptr()[0], pixels.shape_ptr()[1], {pixels.data(), pixels.size()}}});
  const Generator::Callbacks callbacks = callbacks_of(listener);
  Generator::Latents given;
  if (latents)
    given = {{latents->shape_ptr(), latents->shape_ptr() + latents->ndim()}, {latents->data(), latents->size()}};
  const nb::gil_scoped_release released;
  return generator.generate({flags.begin(), flags.end()}, images, callbacks, latents ? &given : nullptr);
}

void bind_generator(nb::module_& module) {
  module.def("input_names", [] {
    std::vector<std::string> names;
    for (const InputSpec& input : all_inputs()) names.push_back(input.name);
    return names;
  });
  module.def("find_lora",
             [](const std::string& name, const std::string& weight_name, const std::string& hub, nb::handle listener) {
               const Generator::Callbacks callbacks = callbacks_of(listener);
               const auto progress = [&](std::string_view /*file*/, uint64_t done, uint64_t total) {
                 callbacks.progress("download", static_cast<double>(done), static_cast<int64_t>(total));
               };
               const nb::gil_scoped_release released;
               return find_lora(name, weight_name, {.hub = hub, .progress = progress});
             });
  nb::class_<Generator::Result>(module, "Result")
      .def(
          "values",
          [](const Generator::Result& result) {
            const std::vector<size_t> shape(result.shape().begin(), result.shape().end());
            return nb::ndarray<nb::numpy, float>(result.values().data(), shape.size(), shape.data());
          },
          nb::rv_policy::reference_internal)
      .def("settings", &Generator::Result::settings)
      .def("save",
           nb::overload_cast<const std::filesystem::path&, std::optional<int>>(&Generator::Result::save, nb::const_),
           nb::arg("path"), nb::arg("quality").none(), nb::call_guard<nb::gil_scoped_release>());
  nb::class_<Generator>(module, "Generator")
      .def("__init__",
           [](Generator* place, const FlagList& flags, nb::handle listener) {
             const Generator::Callbacks callbacks = callbacks_of(listener);
             const nb::gil_scoped_release released;
             new (place) Generator({flags.begin(), flags.end()}, callbacks);
           })
      .def("generate", generate_with, nb::arg("flags"), nb::arg("listener"), nb::arg("pictures"),
           nb::arg("latents").none())
      .def("set_loras",
           [](Generator& generator, const FlagList& flags, nb::handle listener) {
             const Generator::Callbacks callbacks = callbacks_of(listener);
             const nb::gil_scoped_release released;
             return generator.set_loras({flags.begin(), flags.end()}, callbacks);
           })
      .def("device", &Generator::device);
}

const Bindings generator_bindings(bind_generator);

}  // namespace
}  // namespace upslope::python
