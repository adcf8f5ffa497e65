// NVIDIA's warp-wide matrix instructions (mma.sync). All 32 lanes of a warp make each call together.
#pragma once
#include "arch/base.cuh"

// d += a · b in float64, for a of 16 × K and b of K × 8. It needs sm_90.
// With g = lane / 4 and c = lane % 4, a lane's value i is:
//   of a, row g + 8 (i % 2) and k = c + 4 (i / 2);
//   of b, column g and k = c + 4 i;
//   of d, row g + 8 (i / 2) and column 2 c + i % 2.
template <int K>
CK_DEVICE void mma(double (&d)[4], const double (&a)[K / 2], const double (&b)[K / 4]) {
  static_assert(K == 4 || K == 8);
  if constexpr (K == 4)
    asm volatile("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
                 : "d"(a[0]), "d"(a[1]), "d"(b[0]));
  else
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
        : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b[0]), "d"(b[1]));
}

// The same for a of 8 × 4, which has only the first 8 rows' values. It needs sm_80.
CK_DEVICE void mma_8x8(double (&d)[2], double a, double b) {
  asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
               : "+d"(d[0]), "+d"(d[1])
               : "d"(a), "d"(b));
}

// 16 × 8 float32 accumulators, for 32 bytes of K in words: one TF32 value each, or two 16-bit ones. Words lie as
// float64 values do. The tensor cores truncate as they add. These and ldmatrix need sm_80.
#define CK_MMA(shape_and_types, sum)                                                                         \
  asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : sum(d[0]), sum(d[1]), sum(d[2]), sum(d[3])                                                           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

CK_DEVICE void mma_tf32(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  CK_MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
}

template <bool Bfloat>
CK_DEVICE void mma_pairs(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  if constexpr (Bfloat)
    CK_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  else
    CK_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
}

// The same for half of K: the first two words of a, and the first of b.
template <bool Bfloat>
CK_DEVICE void mma_pairs(float (&d)[4], const u32 (&a)[2], const u32 (&b)[1]) {
#define CK_SHORT_MMA(types)                                                                                    \
  asm("mma.sync.aligned.m16n8k8.row.col.f32." types ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                         \
      : "r"(a[0]), "r"(a[1]), "r"(b[0]))
  if constexpr (Bfloat)
    CK_SHORT_MMA("bf16.bf16");
  else
    CK_SHORT_MMA("f16.f16");
}

// Four 8-bit integers a word, into int32 accumulators that wrap.
template <bool SignedA, bool SignedB>
CK_DEVICE void mma_bytes(i32 (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  if constexpr (SignedA && SignedB) CK_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
  if constexpr (SignedA && !SignedB) CK_MMA("m16n8k32.row.col.s32.s8.u8.s32", "+r");
  if constexpr (!SignedA && SignedB) CK_MMA("m16n8k32.row.col.s32.u8.s8.s32", "+r");
  if constexpr (!SignedA && !SignedB) CK_MMA("m16n8k32.row.col.s32.u8.u8.s32", "+r");
}

// No instruction. The compiler's front end cannot tell what it returns, and so moves nothing that uses it out of a
// loop.
CK_DEVICE u32 opaque(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}

CK_DEVICE void prefetch_to_l2(const char* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

CK_DEVICE bool any_in_warp(bool condition) { return __any_sync(~0u, condition); }

// As __byte_perm, but a choice of 8 or more fills its byte with the top bit of the byte that is 8 lower.
template <u32 Choices>
CK_DEVICE u32 permute_bytes(u32 low, u32 high) {
  u32 word;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(low), "r"(high), "n"(Choices));
  return word;
}

// ldmatrix: four matrices of eight 16-byte rows. Lane l gives the shared address of row l % 8 of matrix l / 8, and gets
// word c of row g of each. Transposed, it gets the 16-bit element g of rows 2 c and 2 c + 1.
template <bool Transposed>
CK_DEVICE void load_matrices(u32 (&words)[4], u32 row) {
  if constexpr (Transposed)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(row));
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(row));
}

// ---- For cutting float32 into the instructions' types. Rounding turns any NaN into one of all ones.

// Two bfloat16 values in a word, rounded toward zero. An infinity becomes the largest finite value of its sign.
CK_DEVICE u32 truncate_to_finite_bfloats(float low, float high) {
  u32 pair;
  asm("cvt.rz.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Two float16 values, rounded to nearest. With Finite, they saturate in the same way.
template <bool Finite>
CK_DEVICE u32 round_to_halves(float low, float high) {
  u32 pair;
  if constexpr (Finite)
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Where one of two float16 values is zero and its float32 is not, it becomes the least float16 of its sign. A NaN may
// do so too. It needs sm_86.
CK_DEVICE u32 keep_nonzero(u32 pair, float low, float high) {
  const u32 bfloats = __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
  asm("{ .reg .b32 least; abs.bf16x2 least, %1; min.bf16x2 least, least, %2; max.xorsign.abs.f16x2 %0, %0, least; }"
      : "+r"(pair)
      : "r"(bfloats), "r"(0x00010001));
  return pair;
}

CK_DEVICE float fma_toward_zero(float a, float b, float c) { return __fmaf_rz(a, b, c); }
