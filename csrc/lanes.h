// Helpers that let one expression compile for a GPU thread's scalar and for a CPU's SIMD register.
//
// Rules and formats are templates over a value type V: float, double, or a GCC/Clang vector of
// them. Arithmetic, comparisons and `?:` already work on all of these; this file adds the rest.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__) && !defined(__CUDACC__)
#define LK_NEON
#include <arm_neon.h>
#endif

// Inlining is forced for correctness too: an out-of-line copy built for AVX-512 could be the one
// that the linker keeps for the baseline.
#ifdef __CUDACC__
#define LK_INLINE __host__ __device__ __forceinline__
#else
#define LK_INLINE inline __attribute__((always_inline))
#endif

#define LK_LAMBDA __attribute__((always_inline))

#ifdef __CUDA_ARCH__
#define LK_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define LK_UNROLL
#else
#define LK_UNROLL _Pragma("GCC unroll 16")
#endif

namespace lk {

#ifndef __CUDACC__
// A struct, because GCC would drop the attribute of an alias that is a template's argument.
template <class T, int kWidth>
struct VectorType {
  typedef T type __attribute__((vector_size(sizeof(T) * kWidth)));
};
template <class T, int kWidth>
using Vector = typename VectorType<T, kWidth>::type;
#endif

// The type of one lane of V. A scalar is its own only lane.
template <class V>
auto first_lane(V x) {
  if constexpr (std::is_arithmetic_v<V>) {
    return x;
  } else {
    return x[0];
  }
}
template <class V>
using LaneOf = decltype(first_lane(V{}));

// The signed integers with the lanes of V, which must have 32 bits each.
template <class V>
using Signed = std::conditional_t<std::is_arithmetic_v<V>, int32_t, decltype(V{} < V{})>;

template <class To, class From>
LK_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Copies one number. On the host, either address may be misaligned.
template <class T>
LK_INLINE void copy_number(T* to, const T* from) {
#ifdef __CUDA_ARCH__
  *to = *from;
#else
  memcpy(static_cast<void*>(to), static_cast<const void*>(from), sizeof(T));
#endif
}

// Whether V is a whole register of floats. For these, GCC's generic code for the functions below
// takes two to four instructions more than the intrinsics.
template <class V>
constexpr bool kIsFloatRegister = std::is_same_v<LaneOf<V>, float> && sizeof(V) > sizeof(float);

// Whether a comparison holds in every lane.
template <class Mask>
LK_INLINE bool all_lanes(Mask holds) {
  if constexpr (std::is_same_v<Mask, bool>) {
    return holds;
  } else {
#if defined(__AVX512F__)
    return _mm512_movepi32_mask(__m512i(holds)) == 0xFFFF;
#elif defined(__AVX2__)
    return _mm256_movemask_ps(__m256(holds)) == 0xFF;
#elif defined(LK_NEON)
    return vminvq_u32(uint32x4_t(holds)) != 0;
#else
    return ~bit_cast<unsigned __int128>(holds) == 0;
#endif
  }
}

// Whether every lane is at most `limit`, and so is not NaN.
template <class V>
LK_INLINE bool all_at_most(V x, LaneOf<V> limit) {
#ifdef __AVX512F__
  if constexpr (kIsFloatRegister<V>) return !_mm512_cmp_ps_mask(x, limit - V{}, _CMP_NLE_UQ);
#endif
  return all_lanes(x <= limit);
}

// Whether no lane of `a` or of `b` is NaN. One comparison can tell.
template <class V>
LK_INLINE bool neither_is_nan(V a, V b) {
#if defined(__AVX512F__)
  if constexpr (kIsFloatRegister<V>) return !_mm512_cmp_ps_mask(a, b, _CMP_UNORD_Q);
#elif defined(__AVX2__)
  if constexpr (kIsFloatRegister<V>) return !_mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_UNORD_Q));
#endif
  return all_lanes(a == a && b == b);
}

template <class V>
LK_INLINE V square_root(V x) {
  if constexpr (std::is_same_v<V, float>) {
    return sqrtf(x);
  } else if constexpr (std::is_same_v<V, double>) {
    return sqrt(x);
  } else {
    for (unsigned lane = 0; lane < sizeof x / sizeof x[0]; ++lane) x[lane] = square_root(x[lane]);
    return x;
  }
}

// a * b + c, rounded once. x86-64's baseline has no such instruction, and calls libm.
template <class V>
LK_INLINE V fused_multiply_add(V a, V b, V c) {
  if constexpr (std::is_same_v<V, float>) {
    return fmaf(a, b, c);
  } else if constexpr (std::is_same_v<V, double>) {
    return fma(a, b, c);
#if defined(__AVX512F__)
  } else if constexpr (kIsFloatRegister<V>) {
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  } else if constexpr (kIsFloatRegister<V>) {
    return _mm256_fmadd_ps(a, b, c);
#elif defined(LK_NEON)
  } else if constexpr (kIsFloatRegister<V>) {
    return vfmaq_f32(c, a, b);
#endif
  } else {
    for (unsigned lane = 0; lane < sizeof a / sizeof a[0]; ++lane)
      a[lane] = fused_multiply_add(a[lane], b[lane], c[lane]);
    return a;
  }
}

// a * b + c, for a product that is exact. Fusing then changes no bit, so it is done if it is fast.
template <class V>
LK_INLINE V exact_multiply_add(V a, LaneOf<V> b, LaneOf<V> c) {
#if defined(__FP_FAST_FMAF) || defined(__CUDA_ARCH__)
  return fused_multiply_add<V>(a, b - V{}, c - V{});
#else
  return a * b + c;
#endif
}

template <class V>
LK_INLINE V magnitude(V x) {
  if constexpr (std::is_same_v<V, float>) {
    return fabsf(x);
  } else if constexpr (std::is_same_v<V, double>) {
    return fabs(x);
  } else {
    using Bits = decltype(x < x);
    return bit_cast<V>(bit_cast<Bits>(x) & ~bit_cast<Bits>(-V{}));
  }
}

// `larger` and `smaller` return `b` if either argument is NaN, as x86's instructions do.
template <class V>
LK_INLINE V larger(V a, V b) {
#if defined(__AVX512F__)
  if constexpr (kIsFloatRegister<V>) return _mm512_maskz_max_ps(-1, a, b);
#elif defined(__AVX2__)
  if constexpr (kIsFloatRegister<V>) return _mm256_max_ps(a, b);
#endif
  return a > b ? a : b;
}

template <class V>
LK_INLINE V smaller(V a, V b) {
#if defined(__AVX512F__)
  if constexpr (kIsFloatRegister<V>) return _mm512_maskz_min_ps(-1, a, b);
#elif defined(__AVX2__)
  if constexpr (kIsFloatRegister<V>) return _mm256_min_ps(a, b);
#endif
  return a < b ? a : b;
}

// at_most and at_least clamp `x`, and propagate NaN.
template <class V, class T>
LK_INLINE V at_most(V x, T limit) {
  return smaller<V>(limit - V{}, x);
}

template <class V, class T>
LK_INLINE V at_least(V x, T limit) {
  return larger<V>(limit - V{}, x);
}

}  // namespace lk
