// A ring of shared-memory stages between one producer thread and its consumer warps. Each tracks its consumer stage.
// A stage's `full` barrier ends a phase when its bytes have landed, and its `empty` one when every reader has left,
// in every block of the cluster, since a multicast load writes to them all.
#pragma once
#include "arch/hopper.cuh"

template <int Stages, int Cluster>
struct Pipeline {
  static constexpr int barrier_bytes = 16 * Stages;

  u32 barriers;
  int stage = 0;
  u32 phase = 0;

  CK_DEVICE u32 full(int of_stage) const { return barriers + 8 * of_stage; }
  CK_DEVICE u32 empty(int of_stage) const { return barriers + 8 * (Stages + of_stage); }

  CK_DEVICE void init(int reading_warps, int writers = 1) const {
    for (int i = 0; i < Stages; ++i) {
      barrier_init(full(i), writers);
      barrier_init(empty(i), reading_warps * Cluster);
    }
  }

  CK_DEVICE void advance() {
    if (++stage == Stages) stage = 0, phase ^= 1;
  }

  CK_DEVICE void skip(int count) {
    const u32 ahead = stage + count;
    stage = ahead % Stages;
    phase ^= ahead / Stages & 1;
  }

  CK_DEVICE void wait_until_empty() const { barrier_wait(empty(stage), phase ^ 1); }

  // The producer waits until the stage is free, and gets the barrier on which to load `bytes`.
  CK_DEVICE u32 acquire(u32 bytes) const {
    wait_until_empty();
    barrier_arrive_expecting(full(stage), bytes);
    return full(stage);
  }

  CK_DEVICE void wait_until_full() const { barrier_wait(full(stage), phase); }

  // Called by every lane of a warp that has finished reading the stage.
  CK_DEVICE void release(int of_stage, int lane) const {
    if (lane >= Cluster) return;
    if constexpr (Cluster == 1)
      barrier_arrive(empty(of_stage));
    else
      barrier_arrive_in(empty(of_stage), lane);
  }
};

// Lets two consumer warpgroups into the main loop in strict alternation, consumer 0 first.
struct PingPong {
  static constexpr int barrier_bytes = 16;

  u32 barriers;
  int consumer;
  u32 phase = consumer ^ 1;

  CK_DEVICE void init() const {
    for (int i = 0; i < 2; ++i) barrier_init(barriers + 8 * i, 4);
  }

  CK_DEVICE void wait() {
    barrier_wait(barriers + 8 * consumer, phase);
    phase ^= 1;
  }

  CK_DEVICE void hand_over(int lane) const {
    if (lane == 0) barrier_arrive(barriers + 8 * (consumer ^ 1));
  }
};
