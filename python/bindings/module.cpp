#include "module.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "upslope/core/build_id.h"
#include "upslope/core/interrupt.h"
#include "upslope/core/platform.h"
#include "upslope/io/text/tokenizer.h"

namespace upslope::python {
namespace {

/// A message may quote a user's bytes, which need not be UTF-8.
void raise_as(PyObject* type, const std::string& message) {
  const nb::object text = nb::steal(PyUnicode_DecodeUTF8(message.data(), std::ssize(message), "backslashreplace"));
  PyErr_SetObject(type, text.ptr());
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const InputError& error) {
    raise_as(PyExc_ValueError, error.what());
  } catch (const ArgumentError& error) {
    raise_as(PyExc_ValueError, error.what());
  } catch (const OutOfMemory& error) {
    raise_as(PyExc_MemoryError, error.what());
  } catch (const Interrupted&) {
    PyErr_SetNone(PyExc_KeyboardInterrupt);
  } catch (const Error& error) {
    raise_as(PyExc_RuntimeError, error.what());
  }
}

}  // namespace

const Bindings*& Bindings::last() noexcept {
  static const Bindings* bindings = nullptr;
  return bindings;
}

void Bindings::add_all(nb::module_& module) {
  for (const Bindings* bindings = last(); bindings != nullptr; bindings = bindings->next_) bindings->add_(module);
}

}  // namespace upslope::python

NB_MODULE(_core, module) {             // NOLINT(readability-identifier-naming,performance-unnecessary-value-param)
  nanobind::set_leak_warnings(false);  // groups and devices last as long as the process
  nanobind::register_exception_translator(upslope::python::translate);
  module.attr("version") = UPSLOPE_VERSION;
  module.def("install_root", [] { return upslope::install_root().string(); });
  module.def("tokenize", [](const std::string& path, const std::vector<std::string>& texts) {
    const upslope::Tokenizer tokenizer(path);
    std::vector<upslope::Tokens> tokens(texts.size());
    for (size_t i = 0; i < texts.size(); ++i) tokens[i] = tokenizer.encode(texts[i]);
    return tokens;
  });
  module.def("shut_down", upslope::shut_down_platforms);
  upslope::python::Bindings::add_all(module);
}
