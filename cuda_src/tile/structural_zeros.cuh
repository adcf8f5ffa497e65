// The zeros that fill a banded or block-diagonal matrix are no terms of the sum, but an infinity or a NaN in x turns
// them into NaN. A sum that is not NaN is right. Where one is, the kernel runs its main loop twice more:
//
// 1. An integer product counts the terms whose x is not finite, and their signs. That makes a sum 0, ±inf or NaN.
// 2. The usual product is added, with such values replaced by finite ones of their sign.
//
// A main loop takes a Pass, whose `x` and `w` turn each word of an operand into what `multiply` takes. Elements keep
// their places in a word. A w that is not finite needs no care, as it meets only the x of its own terms.
#pragma once
#include "arch/mma.cuh"
#include "tile/numbers.cuh"

// Masks for a word of one float32, or of two 16-bit floats.
template <class Element>
struct WordOf {
  static constexpr u32 ones = sizeof(Element) == 4 ? 1 : 0x10001, signs = ones << (8 * sizeof(Element) - 1);
  static constexpr u32 least_normals = is_same<Element, Half> ? signs >> 5 : signs >> 8;
  static constexpr u32 exponents = signs - least_normals;
};

template <class Element>
struct PlainPass {
  static constexpr bool is_plain = true, counts = false;

  static CK_DEVICE u32 x(u32 word) { return word; }
  // A zero is a term only if its sign bit is set in `kept`.
  static CK_DEVICE u32 w(u32 word, u32 kept) { return word; }
  static CK_DEVICE void multiply(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    mma_pairs<Element::is_bfloat>(d, a, b);
  }
};

template <class Element>
struct FinitePass : PlainPass<Element> {
  static constexpr bool is_plain = false;

  // An exponent of all ones carries into the sign's place, and loses its top bit.
  static CK_DEVICE u32 x(u32 word) {
    using Masks = WordOf<Element>;
    return word ^ (((word & Masks::exponents) + Masks::least_normals) >> 1 & Masks::signs >> 1);
  }
};

// An element becomes two signed bytes: -128 if it counts, and its sign if it has one. NaN and 0 have none. So the sums,
// which are integers in the accumulators' bits, gain 2^14 for each term that is not finite, and 1 or -1 if that is an
// infinity. They hold fewer than 2^13 terms.
template <class Element>
struct CountingPass {
  using Masks = WordOf<Element>;
  static constexpr bool is_plain = false, counts = true;

  static CK_DEVICE u32 x(u32 word) {
    const u32 not_finite = (word & ~Masks::signs) + Masks::least_normals, nan = not_finite - Masks::ones;
    return bytes(word, not_finite, not_finite & ~nan);
  }

  static CK_DEVICE u32 w(u32 word, u32 kept) {
    const u32 not_zero = (word & ~Masks::signs) + ~Masks::signs;
    return bytes(word, not_zero | kept, not_zero);
  }

  static CK_DEVICE void multiply(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    i32 sums[4];
    memcpy(sums, d, sizeof(sums));
    mma_bytes<true, true>(sums, a, b);
    memcpy(d, sums, sizeof(sums));
  }

  static CK_DEVICE float sum_of_counted(float accumulator) {
    const int both = bit_cast<int>(accumulator), terms = (both + (1 << 13)) >> 14, net_sign = both - (terms << 14);
    return __uint_as_float(!terms ? 0 : net_sign == terms ? 0x7f800000 : net_sign == -terms ? 0xff800000 : 0x7fffffff);
  }

 private:
  // The conditions are in the elements' sign bits.
  static CK_DEVICE u32 bytes(u32 word, u32 is_counted, u32 has_sign) {
    const u32 wanted = permute_bytes<0xfbd9>(has_sign, is_counted) & (sizeof(Element) == 4 ? 0xffff0000 : ~0u);
    return wanted & (permute_bytes<0x4b49>(word, 0) | 0x80018001);
  }
};

// `add_products(pass)` adds to `accumulators`, an array of floats of any rank. All of a warp's lanes call this
// together. `InTurns` passes the counts through four registers, for a kernel in which all at once would spill.
template <class Element, bool InTurns = false, class Accumulators, class AddProducts>
CK_DEVICE void sum_without_structural_zeros(Accumulators& accumulators, AddProducts add_products) {
  constexpr int count = sizeof(Accumulators) / sizeof(float);
  float* const sums = reinterpret_cast<float*>(&accumulators);
#pragma unroll
  for (int i = 0; i < count; ++i) sums[i] = 0;
  add_products(CountingPass<Element>());
  if constexpr (InTurns) {
#pragma unroll 1
    for (int turn = 0; turn < count / 4; ++turn) {
      const float first[] = {sums[0], sums[1], sums[2], sums[3]};
#pragma unroll
      for (int i = 0; i < count; ++i)
        sums[i] = i + 4 < count ? sums[i + 4] : CountingPass<Element>::sum_of_counted(first[i % 4]);
    }
  } else {
#pragma unroll
    for (int i = 0; i < count; ++i) sums[i] = CountingPass<Element>::sum_of_counted(sums[i]);
  }
  add_products(FinitePass<Element>());
}
