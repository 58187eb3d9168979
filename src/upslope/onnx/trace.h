#pragma once

#include "upslope/core/device.h"
#include "upslope/onnx/builder.h"

namespace upslope::onnx {

/// The kernels of a Trace.
const KernelTable& translations();

/// A device whose kernels compute nothing, and add nodes to a graph. Ops that it has no kernel for run composed.
class Trace final : public Device, public Builder {
 public:
  Trace();

  /// In the model, one of u8 is boolean and one of int32 is int64, as PyTorch has masks and classes.
  Tensor add_input(const std::string& name, const Spec& spec);
  /// Its constant has no bytes.
  Tensor add_weight(const std::string& name, const Spec& spec);
  Graph finish(const std::vector<std::string>& names, const std::vector<Tensor>& outputs);

  /// The values of any view, made of what was written to its storage.
  Value read(const Tensor& x);
  Value read(const Tensor& x, DType dtype) { return cast(read(x), x.dtype(), dtype); }
  /// With size 1 on the axes that it only repeats, for a node that broadcasts.
  Value read_once(const Tensor& x);
  void write(const Tensor& y, const Value& value);

  Stream& compute_stream() override { return stream_; }
  Stream& copy_stream() override { return stream_; }
  bool run(const Call& call) override { return translations().run(call); }

 private:
  /// All of a storage, in the order of its memory.
  struct Contents {
    Value value;
    Shape shape;
  };

  struct Uploads final : ImmediateStream {
    void upload(void* to, const void* from, size_t bytes) override;
    void download(void* to, const void* from, size_t bytes) override;

    std::map<const void*, std::string> bytes_at;
  };

  Contents contents_of(const Tensor& x);
  Contents uploaded(std::string bytes, DType dtype);
  Value view(const Contents& contents, const Tensor& x);

  Uploads stream_;
  std::map<std::weak_ptr<const void>, Contents, std::owner_less<>> storages_;
};

}  // namespace upslope::onnx
