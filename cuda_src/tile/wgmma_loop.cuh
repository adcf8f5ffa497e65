// A consumer warpgroup's main loop over the K tiles of one tile, which it holds as MTiles of 64 rows, a wgmma's M.
// A stage holds x's tile and then w's. With several `stage_taps` it holds w's for each, and each meets x's tile
// `tap_rows` further down. The swizzles go by the address, so a descriptor may start at any row.
// A sliced w has each step's slices side by side along K (kernels/pack.cu), over as many WTiles as they fill.
#pragma once
#include "arch/mma.cuh"
#include "operand/lines.cuh"
#include "tile/numbers.cuh"
#include "tile/slicing.cuh"
#include "tile/swizzle.cuh"

template <class T, int Count>
CK_DEVICE void pin(T (&values)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i)
    if constexpr (sizeof(T) == 4)
      pin_register(values[i]);
    else
      pin(values[i]);
}

template <class Config, class Scheme, class XTile, class WTile, class Ring, int MTiles, int XBytes, int StageBytes>
struct MainLoop {
  using Register = Choose<is_integer<typename Config::X>, i32, float>;
  using MTile = Register[WTile::rows / 2];

  u32 shared;
  int first_row, warp, lane;  // of this consumer in the tile, and of this thread in the consumer
  float x_scales[MTiles][2];  // of this thread's rows, if the Scheme scales them
  Leads x_leads;              // with `copies_x`

  // Calls `issued` when the last products are under way, and returns with every stage released.
  template <class Issued>
  CK_DEVICE void run(MTile (&accumulators)[MTiles], Ring& ring, int k_tiles, Issued issued) const {
    if constexpr (Config::promotions > 0)
      promote(accumulators, ring, k_tiles, issued);
    else if constexpr (Config::copies_x)
      accumulate_from_registers(accumulators, ring, k_tiles, issued);
    else
      accumulate(accumulators, ring, k_tiles, issued);
  }

 private:
  // A step takes 32 bytes of each slice, and so this many times 32 bytes of x.
  static constexpr int terms = sizeof(typename Config::X) / sizeof(typename Config::W);
  static constexpr int steps = Config::stage_taps * XTile::steps / terms;
  static constexpr int pieces = Config::promotions ? Config::promotions : 1;

  static CK_DEVICE constexpr int x_row(int step) { return step / XTile::steps * Config::tap_rows; }
  static CK_DEVICE constexpr u32 w_shift(int step, int slice = 0) {
    const int w_step = step * Scheme::slices + slice;
    return WTile::shift(w_step / WTile::steps * WTile::held_rows, w_step % WTile::steps);
  }

  static CK_DEVICE void clear(MTile (&accumulators)[MTiles]) {
#pragma unroll
    for (int i = 0; i < MTiles * WTile::rows / 2; ++i) accumulators[i % MTiles][i / MTiles] = 0;
  }

  CK_DEVICE u64 x_descriptor(int stage) const {
    return XTile::descriptor(shared + first_row * XTile::row_bytes) + stage * (StageBytes >> 4);
  }
  CK_DEVICE u64 w_descriptor(int stage) const { return WTile::descriptor(shared + XBytes) + stage * (StageBytes >> 4); }

  CK_DEVICE void multiply(MTile& accumulators, int stage, int m_tile, int step, bool accumulate) const {
    wgmma<typename Config::X, typename Config::W, XTile::transposed, WTile::transposed>(
        accumulators, x_descriptor(stage) + XTile::shift(64 * m_tile + x_row(step), step % XTile::steps),
        w_descriptor(stage) + w_shift(step), accumulate);
  }

  // The tensor cores do all the adding. One K tile stays in flight, so a stage is released once the next is issued.
  template <class Issued>
  CK_DEVICE void accumulate(MTile (&accumulators)[MTiles], Ring& ring, int k_tiles, Issued issued) const {
#if __CUDACC_VER_MAJOR__ == 12
    // The first product ignores the accumulators, but up to 12.8 ptxas serialises the wgmmas unless they are defined
    // here.
    clear(accumulators);
    pin(accumulators);
#endif
    int previous = 0;
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile, ring.advance()) {
      ring.wait_until_full();
      pin(accumulators);
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < steps; ++step)
#pragma unroll
        for (int m_tile = 0; m_tile < MTiles; ++m_tile)
          multiply(accumulators[m_tile], ring.stage, m_tile, step, k_tile > 0 || step > 0);
      wgmma_commit();
      wgmma_wait<1>();
      if (k_tile > 0) ring.release(previous, lane);
      previous = ring.stage;
    }
    issued();
    wgmma_wait<0>();
    pin(accumulators);
    ring.release(previous, lane);
  }

  // The same for an x that no descriptor fits. While one consumer reads it, the tensor cores serve the other.
  template <class Issued>
  CK_DEVICE void accumulate_from_registers(MTile (&accumulators)[MTiles], Ring& ring, int k_tiles,
                                           Issued issued) const {
    static_assert(MTiles == 1);
    clear(accumulators);
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile, ring.advance()) {
      ring.wait_until_full();
      u32 x[steps][4];
#pragma unroll
      for (int step = 0; step < steps; ++step) read_x(x[step], ring.stage, 0, step);
      pin(x), pin(accumulators);
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < steps; ++step)
        wgmma_from_registers<typename Config::W, WTile::transposed>(accumulators[0], x[step],
                                                                    w_descriptor(ring.stage) + w_shift(step), true);
      wgmma_commit();
      wgmma_wait<0>();
      pin(accumulators);
      ring.release(ring.stage, lane);
    }
    issued();
  }

  // Tensor cores truncate as they add, float8 ones after 14 bits. So each piece of a sum starts from zero, and the
  // ordinary cores add it to the accumulators, rounding to nearest. Meanwhile the tensor cores serve the other
  // consumer. A piece is a part of a K tile, or `promoted_k_tiles` whole ones.
  template <class Issued>
  CK_DEVICE void promote(MTile (&accumulators)[MTiles], Ring& ring, int k_tiles, Issued issued) const {
    constexpr int together = Config::promoted_k_tiles;
    static_assert(together == 1 || (together == 2 && pieces == 1 && Scheme::is_sliced), "no other is written");
    clear(accumulators);
#pragma unroll 1
    for (int left = k_tiles; left >= together; left -= together)
      promote_k_tiles<together>(accumulators, ring, left == together, issued);
    if constexpr (together > 1)
      if (k_tiles % together) promote_k_tiles<1>(accumulators, ring, true, issued);
  }

  template <int KTiles, class Issued>
  CK_DEVICE void promote_k_tiles(MTile (&accumulators)[MTiles], Ring& ring, bool are_last, Issued issued) const {
    constexpr int piece_steps = (KTiles * steps + pieces - 1) / pieces;
    int stages[KTiles];
#pragma unroll
    for (int i = 0; i < KTiles; ++i, ring.advance()) {
      ring.wait_until_full();
      stages[i] = ring.stage;
    }
#pragma unroll
    for (int piece = 0; piece < MTiles * pieces; ++piece) {
      const bool last = piece == MTiles * pieces - 1;
      const int m_tile = piece / pieces, first = piece % pieces * piece_steps;
      const int count = min(KTiles * steps - first, piece_steps);
      MTile partial;
      if constexpr (Scheme::is_sliced)
        issue_slices<piece_steps>(partial, stages, m_tile, first, count);
      else
        issue(partial, stages[0], m_tile, first, count);
      wgmma_commit();
      if (last && are_last) issued();
      wgmma_wait<0>();
      pin(partial);
#pragma unroll
      for (int i = 0; i < KTiles; ++i)
        if (last) ring.release(stages[i], lane);
#pragma unroll
      for (int i = 0; i < WTile::rows / 2; ++i) accumulators[m_tile][i] += partial[i];
    }
  }

  CK_DEVICE void issue(MTile& partial, int stage, int m_tile, int first, int count) const {
    pin(partial);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < count; ++step) multiply(partial, stage, m_tile, first + step, step > 0);
  }

  // Eight words of K. Word i is word lane % 4 + 4 (i / 2) of row lane / 4 + 8 (i % 2).
  CK_DEVICE void read_x(u32 (&words)[4], int stage, int m_tile, int step) const {
    const u32 start = stage * StageBytes + 64 * m_tile * XTile::row_bytes;
    const int top = first_row + 16 * warp + x_row(step), k = step % XTile::steps * 8;
    if constexpr (Config::copies_x) {
      XTile::read(words, shared_memory() + stage * StageBytes, x_leads, top + 64 * m_tile, step, lane);
    } else if constexpr (XTile::transposed) {
      const u32 lane_offset = XTile::offset(top + lane / 4, lane % 4);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        words[i] = load<u32>(shared_memory() + start + XTile::moved(lane_offset, i % 2 * 8, k + i / 2 * 4));
    } else {
      load_matrices<false>(words, shared + start + XTile::moved(XTile::offset(top + lane % 16, lane / 16 * 4), 0, k));
    }
  }

  // A word of two terms gets k and k + 4, since a lane reads those. kernels/pack.cu gives w the same order.
  CK_DEVICE void slice_x(u32 (&x)[Scheme::slices][4], const u32 (&words)[terms][4], int m_tile) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Array<float, terms> values;
#pragma unroll
      for (int term = 0; term < terms; ++term) {
        const int quad = i / 2 * terms + term;
        values[term] = __uint_as_float(words[quad / 2][quad % 2 * 2 + i % 2]);
      }
      const auto slices = Scheme::Slicing::slices(values, x_scales[m_tile][i % 2]);
#pragma unroll
      for (int slice = 0; slice < Scheme::slices; ++slice) x[slice][i] = slices[slice];
    }
  }

  // x passes through registers, where it is sliced, so it may lie either way and is read from memory only once.
  // Each step is sliced while the tensor cores work on the small products of the one before.
  // The steps count on from one of `stages` into the next.
  template <int MostSteps>
  CK_DEVICE void issue_slices(MTile& partial, const int* stages, int m_tile, int first, int count) const {
    u32 words[MostSteps][terms][4], x[MostSteps][Scheme::slices][4];
#pragma unroll
    for (int i = 0; i < count * terms; ++i) {
      const int step = first + i / terms;
      read_x(words[i / terms][i % terms], stages[step / steps], m_tile, step % steps * terms + i % terms);
    }
    int sliced_steps = 0;
    pin(partial);
    each_slice_product<Scheme>(count, [&](int step, int x_slice, int w_slice, bool is_first) {
      if (step == sliced_steps) {
        slice_x(x[step], words[step], m_tile);
        pin(x[step]);
        wgmma_fence();
        ++sliced_steps;
      }
      const u64 w = w_descriptor(stages[(first + step) / steps]) + w_shift((first + step) % steps, w_slice);
      wgmma_from_registers<typename Config::W>(partial, x[step][x_slice], w, !is_first);
    });
  }
};
