#pragma once

#include "upslope/core/device.h"

namespace upslope {

/// Puts one of the questions in lossy_attributes.h to a device. With no kernel for it, the answer is no.
template <class Question>
bool offers(Device& device, const Question& question) {
  return device.run({.name = Question::name, .attributes = &question, .inputs = {}, .outputs = {}});
}

}  // namespace upslope
