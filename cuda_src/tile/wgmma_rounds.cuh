// A consumer warpgroup's loop over the rounds of one tile, which it holds as Slabs of 64 rows.
// A stage holds x's tile and then w's. With several `slides` it holds a tile of w for each, and each meets x's tile
// `slide_lines` further down. The swizzles go by the address, so a descriptor may start at any line.
#pragma once
#include "arch/mma.cuh"
#include "tile/numbers.cuh"
#include "tile/swizzle.cuh"
#include "tile/tf32.cuh"

template <class T, int Count>
CK_DEVICE void pin(T (&values)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i)
    if constexpr (sizeof(T) == 4)
      pin_register(values[i]);
    else
      pin(values[i]);
}

template <class Config, class XTile, class WTile, class Ring, int Slabs, int XBytes, int StageBytes>
struct Rounds {
  using Register = Choose<is_integer<typename Config::X>, i32, float>;
  using Slab = Register[WTile::lines / 2];

  u32 shared;
  int first_row, warp, lane;  // of this consumer in the tile, and of this thread in the consumer

  // Calls `issued` when the last products are under way, and returns with every stage released.
  template <class Issued>
  CK_DEVICE void run(Slab (&sums)[Slabs], Ring& ring, int rounds, Issued issued) const {
    if constexpr (Config::promotions > 0)
      promote(sums, ring, rounds, issued);
    else
      accumulate(sums, ring, rounds, issued);
  }

 private:
  static constexpr int steps = Config::slides * XTile::steps;
  static constexpr int pieces = Config::promotions ? Config::promotions : 1,
                       piece_steps = (steps + pieces - 1) / pieces;

  static CK_DEVICE constexpr int x_line(int step) { return step / XTile::steps * Config::slide_lines; }
  static CK_DEVICE constexpr u32 w_shift(int step, int plane = 0) {
    return WTile::shift((step / XTile::steps * Config::w_planes + plane) * WTile::lines, step % XTile::steps);
  }

  static CK_DEVICE void clear(Slab (&sums)[Slabs]) {
#pragma unroll
    for (int i = 0; i < Slabs * WTile::lines / 2; ++i) sums[i % Slabs][i / Slabs] = 0;
  }

  CK_DEVICE u64 x_descriptor(int stage) const {
    return XTile::descriptor(shared + first_row * XTile::line_bytes) + stage * (StageBytes >> 4);
  }
  CK_DEVICE u64 w_descriptor(int stage) const { return WTile::descriptor(shared + XBytes) + stage * (StageBytes >> 4); }

  CK_DEVICE void multiply(Slab& sums, int stage, int slab, int step, bool accumulate) const {
    wgmma<typename Config::X, typename Config::W, XTile::transposed, WTile::transposed>(
        sums, x_descriptor(stage) + XTile::shift(64 * slab + x_line(step), step % XTile::steps),
        w_descriptor(stage) + w_shift(step), accumulate);
  }

  // The tensor cores keep the sums. One round stays in flight, so a stage is released once the next is issued.
  template <class Issued>
  CK_DEVICE void accumulate(Slab (&sums)[Slabs], Ring& ring, int rounds, Issued issued) const {
#if __CUDACC_VER_MAJOR__ == 12
    // The first product ignores the sums, but up to 12.8 ptxas serialises the wgmmas unless they are defined here.
    clear(sums);
    pin(sums);
#endif
    int previous = 0;
#pragma unroll 1
    for (int round = 0; round < rounds; ++round, ring.advance()) {
      ring.wait_until_full();
      pin(sums);
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < steps; ++step)
#pragma unroll
        for (int slab = 0; slab < Slabs; ++slab) multiply(sums[slab], ring.stage, slab, step, round > 0 || step > 0);
      wgmma_commit();
      wgmma_wait<1>();
      if (round > 0) ring.release(previous, lane);
      previous = ring.stage;
    }
    issued();
    wgmma_wait<0>();
    pin(sums);
    ring.release(previous, lane);
  }

  // Tensor cores truncate as they add, float8 ones after 14 bits. So each piece of a round starts from zero, and
  // the ordinary cores add it to the sums, rounding to nearest. Meanwhile the tensor cores serve the other consumer.
  template <class Issued>
  CK_DEVICE void promote(Slab (&sums)[Slabs], Ring& ring, int rounds, Issued issued) const {
    clear(sums);
#pragma unroll 1
    for (int round = 0; round < rounds; ++round, ring.advance()) {
      ring.wait_until_full();
#pragma unroll
      for (int piece = 0; piece < Slabs * pieces; ++piece) {
        const bool last = piece == Slabs * pieces - 1;
        Slab part;
        issue(part, ring.stage, piece / pieces, piece % pieces * piece_steps);
        wgmma_commit();
        if (last && round == rounds - 1) issued();
        wgmma_wait<0>();
        pin(part);
        if (last) ring.release(ring.stage, lane);
#pragma unroll
        for (int i = 0; i < WTile::lines / 2; ++i) sums[piece / pieces][i] += part[i];
      }
    }
  }

  CK_DEVICE void issue(Slab& part, int stage, int slab, int first) const {
    const int count = steps - first < piece_steps ? steps - first : piece_steps;
    if constexpr (is_same<typename Config::X, float>) {
      issue_tf32(part, stage, slab, first, count);
    } else {
      pin(part);
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < count; ++step) multiply(part, stage, slab, first + step, step > 0);
    }
  }

  CK_DEVICE void read_x(u32 (&words)[4], int stage, int slab, int step) const {
    const u32 start = stage * StageBytes + 64 * slab * XTile::line_bytes;
    const int top = first_row + 16 * warp + x_line(step), term = step % XTile::steps * 8;
    if constexpr (XTile::transposed) {
      const u32 own = XTile::offset(top + lane / 4, lane % 4);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        words[i] = load<u32>(shared_memory() + start + XTile::moved(own, i % 2 * 8, term + i / 2 * 4));
    } else {
      load_matrices<false>(words,
                           shared + start + XTile::moved(XTile::offset(top + lane % 16, lane / 16 * 4), 0, term));
    }
  }

  // x passes through registers, where it is split, so it may lie either way and is read from memory only once.
  // w arrives split: its high plane, then its low one.
  CK_DEVICE void issue_tf32(Slab& part, int stage, int slab, int first, int count) const {
    constexpr bool split = Config::w_planes == 2;
    u32 words[piece_steps][4];
#pragma unroll
    for (int step = 0; step < count; ++step) read_x(words[step], stage, slab, first + step);
    float high[piece_steps][4], low[piece_steps][4];
#pragma unroll
    for (int at = 0; at < 4 * count; ++at) {
      const float value = __uint_as_float(words[at / 4][at % 4]);
      high[at / 4][at % 4] = split ? round_to_tf32(value) : round_to_tf32_keeping_nan(value);
      low[at / 4][at % 4] = value - high[at / 4][at % 4];
    }
#pragma unroll
    for (int step = 0; step < count; ++step) {
      pin(high[step]);
      if constexpr (split) pin(low[step]);
    }
    pin(part);
    wgmma_fence();
    const u64 w = w_descriptor(stage);
    // The small products come first, while the sum is still small enough to keep their bits.
#pragma unroll
    for (int step = 0; split && step < count; ++step) {
      wgmma_tf32(part, low[step], w + w_shift(first + step), step > 0);
      wgmma_tf32(part, high[step], w + w_shift(first + step, 1), true);
    }
#pragma unroll
    for (int step = 0; step < count; ++step) wgmma_tf32(part, high[step], w + w_shift(first + step), split || step > 0);
  }
};
