#include "upslope/pipelines/job_plan.h"

#include "upslope/core/build_id.h"
#include "upslope/core/shape_device.h"
#include "upslope/io/json.h"

namespace upslope {

Json made_by(const Model& model, Placement placement) {
  return {{"upslope", UPSLOPE_VERSION}, {"model", model.name()}, {"dtype", format_as(placement.dtype)}};
}

Shape stored_shape(const Model& model, const Settings& settings) {
  ShapeDevice shapes(false);
  return model.to_stored(Tensor({model.latent_shape(settings), DType::f32}, shapes)).shape();
}

}  // namespace upslope
