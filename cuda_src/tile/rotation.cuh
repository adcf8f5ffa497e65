// A warp keeps the scheduler that its number gives it. So where the last warps of every block have less to do, the
// same schedulers idle, unless the blocks differ in which warp comes first.
#pragma once
#include "arch/base.cuh"

// For blocks of a multiple of 128 threads. A thread keeps its place among its 32 neighbours.
CK_DEVICE u32 rotated_thread() { return threadIdx.x ^ (blockIdx.x * 0x9e3779b9u >> 30) * 32; }
