#include "upslope/pipelines/timetable.h"

namespace upslope {

Timetable::Timetable(const Mesh& mesh, Range steps, int64_t negative_every) {
  const Degrees& degrees = mesh.degrees();
  const int passes_in_a_step = degrees.bands * (negative_every == 1 && degrees.cfg == 1 ? 2 : 1);
  if (degrees.pipeline > 1 && passes_in_a_step >= 2 * degrees.pipeline) hop = 2;

  std::vector<int64_t> back_by{0};  // the tick by which this many turns' velocities are on the first stage
  std::vector<size_t> needs(static_cast<size_t>(degrees.bands));
  int64_t tick = 0;
  for (int64_t i = 0; i < steps.count; ++i) {
    const bool is_whole = degrees.bands == 1 || i < degrees.warmup_steps;
    for (int band = is_whole ? all_bands : 0; band < (is_whole ? 0 : degrees.bands); ++band) {
      Turn turn{steps.first + i, band, {with_prompt}, {}};
      if (negative_every > 0 && i % negative_every == 0) turn.branches.push_back(with_negative);
      const size_t needed = is_whole ? turns.size() : needs[band];
      for (const Branch branch : turn.branches) {
        if (degrees.cfg > 1 && branch != mesh.cfg().rank()) continue;
        turn.own_branches.push_back(branch);
        tick = std::max(tick, back_by[needed]);
        passes.push_back({turns.size(), branch, needed, tick});
        ticks = tick++ + (degrees.pipeline * hop);
      }
      turns.push_back(turn);
      back_by.push_back(ticks);
      std::ranges::fill(is_whole ? std::span(needs) : std::span(needs).subspan(band, 1), turns.size());
    }
  }
}

const Timetable::Pass* Timetable::at(int64_t tick, int stage) const {
  const auto found = std::ranges::lower_bound(passes, tick - (stage * hop), {}, &Pass::tick);
  return found != passes.end() && found->tick == tick - (stage * hop) ? &*found : nullptr;
}

}  // namespace upslope
