// Complex instructions (arch/matrix.cuh) made of real ones. They take the four products of plain arithmetic and no
// others, so a NaN or an infinity goes no further than it does there.
#pragma once
#include "arch/matrix.cuh"
#include "tile/numbers.cuh"

// On the integer units, since float64 arithmetic would take time from the tensor cores.
template <class T>
CK_DEVICE T negated_if(bool wanted, T value) {
  using Bits = Word<sizeof(T)>;
  return bit_cast<T>(Bits(bit_cast<Bits>(value) ^ Bits(wanted) << (8 * sizeof(T) - 1)));
}

// Four real instructions, on the real and imaginary parts of factors that have one value in a lane.
template <class Real, bool ConjugateW>
struct InFourProducts : Real {
  using T = typename Real::Accumulator;
  using X = Complex<T>;
  using W = X;
  using Accumulator = X;
  static constexpr int count = Real::D::values;

  static CK_DEVICE void multiply(Accumulator (&d)[count], const X (&a)[1], const W (&b)[1]) {
    T re[count], im[count];
#pragma unroll
    for (int i = 0; i < count; ++i) re[i] = d[i].re, im[i] = d[i].im;
    Real::multiply(re, {a[0].re}, {b[0].re});
    Real::multiply(im, {a[0].im}, {b[0].re});
    Real::multiply(re, {negated_if(!ConjugateW, a[0].im)}, {b[0].im});
    Real::multiply(im, {negated_if(ConjugateW, a[0].re)}, {b[0].im});
#pragma unroll
    for (int i = 0; i < count; ++i) d[i] = {re[i], im[i]};
  }
};

// One of NVIDIA's 16 × 8 instructions, with 8 rows' real sums above their imaginary ones, over half its K: it takes
// (re, im) of x times re of w, and (-im, re) times im. That needs half the registers of four products as long.
template <class Real, bool ConjugateW, class T = typename Real::Accumulator, int Quads = Real::B::values / 2>
struct InOneProduct : Symmetric<Complex<T>, Complex<T>, Layout<typename Real::A::Lanes, Digits<Along<Quads, 4>>>,
                                Layout<typename Real::D::Lanes, Digits<Along<2>>>> {
  static CK_DEVICE void multiply(Complex<T> (&d)[2], const Complex<T> (&a)[Quads], const Complex<T> (&b)[Quads]) {
    T x[4 * Quads], w[2 * Quads], sums[4] = {d[0].re, d[1].re, d[0].im, d[1].im};
#pragma unroll
    for (int i = 0; i < Quads; ++i) {
      x[4 * i] = a[i].re, x[4 * i + 2] = negated_if(!ConjugateW, a[i].im);
      x[4 * i + 1] = a[i].im, x[4 * i + 3] = negated_if(ConjugateW, a[i].re);
      w[2 * i] = b[i].re, w[2 * i + 1] = b[i].im;
    }
    Real::multiply(sums, x, w);
    d[0] = {sums[0], sums[2]}, d[1] = {sums[1], sums[3]};
  }
};
