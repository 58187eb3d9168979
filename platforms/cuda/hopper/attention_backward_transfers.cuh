#pragma once

// The two warps of attention's backward pass that move its tiles by TMA.

#include "cuda/hopper/attention_backward_tasks.cuh"

namespace upslope::cuda::hopper::backward {

/// One thread loads the tiles of queries, and follows each task's with an empty stage.
template <int Dim>
__device__ void load_queries(const Problem& problem, QueryTiles& tiles) {
  constexpr int rows = tile_queries(Dim);
  constexpr uint32_t term_bytes = 2 * rows * sizeof(float);
  for (auto task = Task<Dim>::first(problem); task.exists(problem); task = task.next(problem)) {
    // The task before is in its last rounds, and still holds the one buffer of keys and that of values.
    for (int box = 0; box < Dim / box_dim; ++box) {
      tma_prefetch(problem.k, task.corner(box));
      tma_prefetch(problem.v, task.corner(box));
    }
    Round round = Round::first(problem, task);
#pragma unroll 1
    for (int left = task.rounds; left > 0; --left) {
      tiles.load((2 * query_bytes) + term_bytes, [&](uint32_t tile, Barrier arrived) {
#pragma unroll
        for (int box = 0; box < Dim / box_dim; ++box) {
          const int4 corner{box * box_dim, round.tile * rows, round.head, task.sample};
          tma_load(tile + (box * rows * row_bytes), problem.q, corner, arrived);
          tma_load(tile + query_bytes + (box * rows * row_bytes), problem.dy, corner, arrived);
        }
        bulk_copy(tile + (2 * query_bytes), problem.row_terms + (round.index(problem, task.sample) * 2 * rows),
                  term_bytes, arrived);
      });
      round.advance(problem, task.first_tile);
    }
    tiles.load(0, [](uint32_t /*tile*/, Barrier /*arrived*/) {});
  }
}

template <int Dim>
__device__ void load_keys(const Problem& problem, const Task<Dim>& task, SharedTiles<Dim>& shared) {
  const auto load = [&](auto& tiles, const CUtensorMap& map) {
    tiles.load(shared.key_bytes, [&](uint32_t tile, Barrier arrived) {
      for (int box = 0; box < Dim / box_dim; ++box)
        tma_load(tile + (box * key_box_bytes), map, task.corner(box), arrived);
    });
  };
  if (lane() == 0 && task.exists(problem)) {
    load(shared.values, problem.v);
    load(shared.keys, problem.k);
  }
  __syncwarp();
}

/// Stores dK and dV from the task's last two stages, and then releases those.
template <int Dim>
__device__ void store_key_gradients(const Problem& problem, const Task<Dim>& task, QueryTiles& tiles) {
#pragma unroll 1
  for (int left = task.rounds; left > 1; --left) tiles = tiles.next();
  const auto store = [&](const CUtensorMap& map) {
    const uint32_t tile = tiles.consumer_wait();
    if (lane() == 0) {
      for (int box = 0; box < Dim / box_dim; ++box) tma_store(tile + (box * key_box_bytes), map, task.corner(box));
      tma_store_wait();
    }
    __syncwarp();
    tiles.release_for_consumers();
  };
  gradients_staged().wait();
  store(problem.dk);
  store(problem.dv);
}

/// One warp's work. TMA serves requests in order, so the next task's keys go before this one's gradients.
template <int Dim>
__device__ void move_keys(const Problem& problem, SharedTiles<Dim>& shared) {
  auto task = Task<Dim>::first(problem);
  load_keys(problem, task, shared);
  while (task.exists(problem)) {
    const auto next = task.next(problem);
    load_keys(problem, next, shared);
    store_key_gradients(problem, task, shared.queries);
    task = next;
  }
}

}  // namespace upslope::cuda::hopper::backward
