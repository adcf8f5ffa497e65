// A ring of stages in shared memory, which all of a block's threads fill by cp.async and then all read. A main loop
// runs over every step-th tile below `end`, and `fetch(tile, stage)` starts one tile's copies to a stage's offset.
//
// Barriers. With several stages there is one in each iteration: it publishes the stage that has just landed, and frees
// the one that was read last, which is then filled `stages - 1` iterations ahead. A single stage takes a second
// barrier, in `release`, and other blocks on the SM hide its loads.
#pragma once
#include "tile/containers.cuh"

// When a single stage is filled. The earlier overlaps the loads with the rest of the iteration, if they are cp.async.
enum class Refill { on_release, on_acquire };

template <int MostStages, Refill When, class Count>
struct Ring {
  Count end, step;
  u32 stage_bytes;
  int stages = MostStages;  // may be an argument, if MostStages is 2
  u32 oldest = 0;

  // How far the fetches of `acquire` are ahead. In place of `start`, a loop may begin that much early and skip its
  // reads until then, so that a long `fetch` is compiled once.
  CK_DEVICE Count lead() const { return (stages - 1) * step; }

  template <class Fetch>
  CK_DEVICE void start(Count first, Fetch fetch) {
#pragma unroll 1
    for (int i = 0; i < max(stages - 1, int(When == Refill::on_release)); ++i) fill(first + i * step, fetch);
  }

  // Returns the offset of the stage that holds `tile`.
  template <class Fetch>
  CK_DEVICE u32 acquire(Count tile, Fetch fetch) {
    if (stages > 1) wait();
    if (stages > 1 || When == Refill::on_acquire) fill(tile + lead(), fetch);
    if (stages == 1) wait();
    return oldest;
  }

  // Follows the last read of `tile`.
  template <class Fetch>
  CK_DEVICE void release(Count tile, Fetch fetch) {
    if (stages > 1) return;
    __syncthreads();
    if constexpr (When == Refill::on_release) fill(tile + step, fetch);
  }

 private:
  // A group is committed even if it is empty, since `wait` counts them.
  template <class Fetch>
  CK_DEVICE void fill(Count tile, Fetch fetch) {
    if (tile < end) fetch(tile, oldest);
    commit_copies();
    if constexpr (MostStages > 1) oldest = oldest == (stages - 1) * stage_bytes ? 0 : oldest + stage_bytes;
  }

  CK_DEVICE void wait() const {
    wait_for_copies<(MostStages > 2 ? MostStages - 2 : 0)>();
    __syncthreads();
  }
};
