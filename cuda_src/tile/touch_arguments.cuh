// A kernel's first use of each cache line of its arguments waits for memory, and its setup meets them one after
// another.
#pragma once
#include "tile/containers.cuh"

// Has the warps read all of those lines at once, with neighbouring blocks starting at different ones. The result is
// always false, and the caller branches on it so that the reads stay.
template <int Threads, class Arguments>
CK_DEVICE bool touch_arguments([[maybe_unused]] const Arguments& arguments) {
#if defined(CK_ARCH) && CK_ARCH >= 900
  constexpr u32 lines = sizeof(Arguments) / 64, warps = (Threads + 31) / 32;
  u32 words = 0;
#pragma unroll
  for (u32 first = 0; first < lines; first += warps)
    words |= reinterpret_cast<const u32*>(&arguments)[(first + threadIdx.x / 32 + blockIdx.x) % lines * 16 + 15];
  return words & blockIdx.y;
#else
  return false;
#endif
}
