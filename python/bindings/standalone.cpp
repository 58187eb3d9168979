// A transformer and a VAE's decoder for callers that have their own encoders and sampler. upslope.standalone wraps
// them.

#include <nanobind/stl/map.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "caller.h"
#include "group.h"
#include "upslope/core/error.h"
#include "upslope/core/shape_device.h"
#include "upslope/io/checkpoint.h"
#include "upslope/io/json.h"
#include "upslope/io/layouts/layout.h"
#include "upslope/models/vae/raw_decoder.h"
#include "upslope/standalone/bound_transformer.h"

namespace upslope::python {
namespace {

struct HeldTensor final : HostMemory {
  explicit HeldTensor(nb::handle tensor) : held(hold(nb::borrow(tensor))) {}
  std::shared_ptr<const void> held;
};

Shape shape_from(nb::handle sizes) {
  Shape shape;
  for (const nb::handle size : sizes) shape.push_back(nb::cast<int64_t>(size));
  return shape;
}

/// `pair` is a contiguous tensor in host memory, and its type as safetensors spells it.
StoredTensor stored_tensor(const std::string& name, nb::handle pair, const std::string& origin) {
  const nb::object tensor = pair[0];
  return {.dtype = nb::cast<std::string>(pair[1]),
          .shape = shape_from(tensor.attr("shape")),
          .data = std::bit_cast<const std::byte*>(nb::cast<uintptr_t>(tensor.attr("data_ptr")())),
          .name = name,
          .file = origin,
          .memory = std::make_shared<HeldTensor>(tensor)};
}

StoredTensors stored_tensors(const nb::dict& pairs) {
  StoredTensors tensors;
  for (const auto& [key, pair] : pairs) {
    const auto name = nb::cast<std::string>(key);
    tensors.emplace(name, stored_tensor(name, pair, "the state dict"));
  }
  return tensors;
}

Config config_from(const std::string& json) { return {parse_json_object(json, "the config"), "the config"}; }

/// Each item is a weight's name, a scale, and the tensors `up`, `down` and `magnitudes`, of which two may be None.
std::vector<LoraUpdate> lora_updates(nb::handle items) {
  std::vector<LoraUpdate> updates;
  for (const nb::handle item : items) {
    const auto name = nb::cast<std::string>(item[0]);
    const auto tensor = [&](int place) { return stored_tensor(name, item[place], "a LoRA"); };
    LoraUpdate update{{}, {name}, nb::cast<float>(item[1]), tensor(2), {}, {}, name};
    if (!item[3].is_none()) update.down = tensor(3);
    if (!item[4].is_none()) update.magnitudes = {.values = tensor(4), .of_inputs = false, .strength_blends = false};
    updates.push_back(std::move(update));
  }
  return updates;
}

std::string with_keywords(const Message& message) {
  return message.spelled([](const std::string& name) { return name; });
}

/// Makes errors name options as Python's keywords.
template <class Work>
auto naming_keywords(const Work& work) {
  try {
    return work();
  } catch (const OptionError& error) {
    throw InputError("{}", with_keywords(error.message()));
  }
}

struct WarningList final : Listener {
  void warn(const Message& message) override { texts.push_back(with_keywords(message)); }
  std::vector<std::string> texts;
};

/// Takes over `object`, and calls `then` once it is destroyed.
template <class T, class Then>
std::shared_ptr<T> owned(std::unique_ptr<T> object, Then then) {
  return {object.release(), [then](T* destroyed) {
            delete destroyed;
            then();
          }};
}

/// PyTorch cannot use what the pool keeps for the next job, so the pool keeps no more than it leaves free.
void leave_room(Device& device) {
  const MemoryPool::Statistics pool = device.pool().statistics();
  if (pool.reserved - pool.in_use > device.free_memory()) device.pool().trim();
}

void require_on(const Device& device, const Caller& caller) {
  require(&caller.device() == &device, "the weights are on {}, but the latents are on {}", device.name(),
          caller.device().name());
}

// Python holds each object through a handle, whose deleter gives the memory back.

struct TransformerHandle {
  std::shared_ptr<StandaloneTransformer> loaded;

  Device& device() const { return *loaded->options().placement.device; }
};

struct BindingHandle {
  std::shared_ptr<BoundTransformer> bound;
  Device* device;
  std::vector<std::string> warnings;
};

struct DecoderHandle {
  std::shared_ptr<const vae::RawDecoder> decoder;
  Device* device;
};

/// `like` is an empty tensor of the device and the type to compute in. `degrees` are tensor, Ulysses and ring.
TransformerHandle load_standalone(const StoredTransformer& stored, nb::handle like, const Arguments::Values& shortcuts,
                                  double resident_share, const std::vector<int>& degrees, Group* group) {
  Caller caller("transformer", like);
  Device* device = &caller.device();
  StandaloneTransformer::Options options{{device, caller.read(like).dtype()}, Arguments(shortcuts), resident_share};
  TransformerHandle handle;
  caller.run_in_pool([&] {
    if (group != nullptr) {
      options.mesh =
          Mesh({.tensor = degrees.at(0), .ulysses = degrees.at(1), .ring = degrees.at(2)}, group->on(*device));
    }
    auto loaded = naming_keywords([&] { return std::make_unique<StandaloneTransformer>(stored, options); });
    handle.loaded = owned(std::move(loaded), [device] { device->pool().trim(); });
    device->pool().trim();
  });
  return handle;
}

bool swap_standalone_loras(const TransformerHandle& transformer, const StoredTransformer& stored, nb::handle like) {
  Caller caller("transformer", like);
  require_on(transformer.device(), caller);
  bool is_swapped = false;
  caller.run_in_pool([&] { is_swapped = transformer.loaded->swap_loras(stored); });
  return is_swapped;
}

/// Checks the weights and the options in a dry run, and returns the bytes that the weights would take on a card.
size_t dry_load(const StoredTransformer& stored, nb::handle like, const Arguments::Values& shortcuts) {
  const DType dtype = Caller("transformer", like).describe(like).dtype();
  ShapeDevice shapes(false);
  return naming_keywords(
      [&] { return StandaloneTransformer(stored, {{&shapes, dtype}, Arguments(shortcuts)}).bytes(); });
}

BindingHandle bind_standalone(const TransformerHandle& transformer, nb::handle latents, const nb::dict& tensors,
                              const std::string& json, std::vector<float> schedule, bool may_use_graph) {
  Caller caller("transformer", latents);
  Device* device = &transformer.device();
  require_on(*device, caller);
  Conditioning conditioning;
  for (const auto& [key, tensor] : tensors) conditioning[nb::cast<std::string>(key)] = caller.read(tensor);
  const Shape shape = shape_from(latents.attr("shape"));
  Settings settings{.timesteps = std::move(schedule), .family = parse_json_object(json, "the settings")};
  settings.guidance_scale = settings.family.value("guidance_scale", 0.0);
  settings.max_sequence_length = settings.family.value("max_sequence_length", int64_t{0});
  WarningList warnings;
  std::unique_ptr<BoundTransformer> bound;
  caller.run_in_pool([&] {
    bound =
        std::make_unique<BoundTransformer>(transformer.loaded, conditioning, shape, settings, may_use_graph, warnings);
  });
  return {owned(std::move(bound), [device] { leave_room(*device); }), device, warnings.texts};
}

void predict_standalone(const BindingHandle& binding, nb::handle latents, float timestep, nb::handle velocity) {
  Caller caller("transformer", latents);
  require_on(*binding.device, caller);
  const Tensor in = caller.read(latents);
  const Tensor out = caller.update(velocity);
  caller.run_in_pool([&] { binding.bound->predict(in, timestep, out); });
}

DecoderHandle load_raw_decoder(const std::string& json, const nb::dict& tensors, nb::handle like) {
  const Config config = config_from(json);
  Checkpoint weights(in_diffusers_names(stored_tensors(tensors), nullptr), config.origin());
  Caller caller("vae", like);
  Device* device = &caller.device();
  const Placement placement{device, caller.read(like).dtype()};
  std::unique_ptr<vae::RawDecoder> decoder;
  caller.run_in_pool([&] { decoder = std::make_unique<vae::RawDecoder>(config, weights, placement); });
  return {owned(std::move(decoder), [device] { device->pool().trim(); }), device};
}

void check_raw_decoder(const std::string& json, const nb::dict& tensors) {
  const Config config = config_from(json);
  Checkpoint weights(in_diffusers_names(stored_tensors(tensors), nullptr), config.origin());
  ShapeDevice shapes(false);
  const vae::RawDecoder checked(config, weights, {&shapes, DType::f32});
}

void decode_raw(const DecoderHandle& handle, nb::handle latents, int64_t strips, nb::handle pixels) {
  Caller caller("vae", latents);
  require_on(*handle.device, caller);
  const Tensor in = caller.read(latents);
  const Tensor out = caller.update(pixels);
  caller.run_in_pool([&] {
    handle.decoder->decode(in, strips, out);
    leave_room(*handle.device);
  });
}

void bind_standalone_models(nb::module_& module) {
  nb::class_<StoredTransformer>(module, "StoredTransformer")
      .def_static("of",
                  [](const std::string& config, const nb::dict& tensors) {
                    return StoredTransformer::of(config_from(config), stored_tensors(tensors));
                  })
      .def_static("open", [](const std::string& model, const std::string& component,
                             const std::string& file) { return StoredTransformer::open(model, component, file); })
      .def_prop_ro("family", [](const StoredTransformer& stored) { return stored.family->name; })
      .def_prop_ro("config", [](const StoredTransformer& stored) { return stored.component.config.json().dump(); })
      .def_prop_ro("sizes",
                   [](const StoredTransformer& stored) {
                     const TransformerSpec spec = stored.spec();
                     return nb::make_tuple(spec.in_channels, spec.out_channels, spec.patch);
                   })
      .def("with_lora",
           [](StoredTransformer stored, nb::handle updates, float strength) {
             stored.add_lora(lora_updates(updates), strength);
             return stored;
           })
      .def("dry_load", dry_load)
      .def("load", load_standalone, "like"_a, "shortcuts"_a, "resident_share"_a, "degrees"_a, "group"_a.none());
  nb::class_<TransformerHandle>(module, "StandaloneTransformer")
      .def_prop_ro("bytes", [](const TransformerHandle& handle) { return handle.loaded->bytes(); })
      .def("swap_loras", swap_standalone_loras)
      .def("bind", bind_standalone);
  nb::class_<BindingHandle>(module, "BoundTransformer")
      .def_ro("warnings", &BindingHandle::warnings)
      .def_prop_ro("computed", [](const BindingHandle& handle) { return handle.bound->computed(); })
      .def("predict", predict_standalone);
  nb::class_<DecoderHandle>(module, "RawDecoder")
      .def_static("check", check_raw_decoder)
      .def_static("load", load_raw_decoder)
      .def("pixel_shape",
           [](const DecoderHandle& handle, nb::handle latents) {
             const Shape shape = handle.decoder->pixel_shape(shape_from(latents));
             return std::vector<int64_t>(shape.begin(), shape.end());
           })
      .def("decode", decode_raw);
  module.def("pool_bytes", [](const std::string& device) { return device_named(device).pool().statistics().reserved; });
}

const Bindings standalone_bindings(bind_standalone_models);

}  // namespace
}  // namespace upslope::python
