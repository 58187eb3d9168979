#include "upslope/engine/device_flags.h"

#include "upslope/core/platform.h"

namespace upslope {

Flags device_flags() {
  return in_group(groups::device,
                  {{"device", "NAME", "auto (the default), or a name that `upslope devices` lists, such as cuda:1"},
                   {"dtype", "bf16|fp16|fp32",
                    "By default bf16 on a card and fp32 on a CPU. bfloat16, float16 and float32 work too"},
                   {"max_device_memory", "SIZE",
                    "The most memory to take on the device, such as 16GiB; by default, all that is free"},
                   {"threads", "N", "The number of CPU threads that compute; by default, one for each core"}});
}

Placement read_placement(const Arguments& arguments) {
  const std::string named = arguments.choice("dtype", {"bf16", "fp16", "fp32"});
  const auto threads = static_cast<int>(arguments.whole("threads", 0, 1, 1024));
  Device& device = open_device(arguments.text("device", "auto"), {.threads = threads});
  Placement placement{&device, device.traits().default_dtype};
  for (const DType dtype : {DType::bf16, DType::f16, DType::f32}) {
    if (arguments.has("dtype") && format_as(dtype) == named) placement.dtype = dtype;
  }
  return placement;
}

}  // namespace upslope
