// Vectors as wide as the target's, with loads and stores for torch's four float types.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__F16C__) || defined(__AVX512F__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))

namespace leanseg {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

struct BFloat16 { uint16_t bits; };
struct Float16 { uint16_t bits; };

typedef float Floats __attribute__((vector_size(kVectorBytes)));
typedef double Doubles __attribute__((vector_size(kVectorBytes)));
typedef int32_t Ints __attribute__((vector_size(kVectorBytes)));
typedef uint32_t Words __attribute__((vector_size(kVectorBytes)));
typedef uint16_t HalfWords __attribute__((vector_size(kVectorBytes / 2)));

// Stored as T, computed as Real<T>, kLanes<T> at a time in a Vector<T>.
template <class T> using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;
template <class T> struct VectorOf { using type = Floats; };
template <> struct VectorOf<double> { using type = Doubles; };
template <class T> using Vector = typename VectorOf<T>::type;
template <class T> constexpr int kLanes = kVectorBytes / sizeof(Real<T>);

// Calls body(T{}) for the type that the code stands for.
template <class Body>
void with_dtype(int code, Body body) {
  switch (code) {
    case 0: return body(float{});
    case 1: return body(double{});
    case 2: return body(BFloat16{});
    default: return body(Float16{});
  }
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Doubles splat(double value) { return value - Doubles{}; }

template <class V, class T>
INLINE V load_bits(const T* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V, class T>
INLINE void store_bits(T* to, V value) { std::memcpy(to, &value, sizeof value); }

INLINE Floats load(const float* from) { return load_bits<Floats>(from); }
INLINE Doubles load(const double* from) { return load_bits<Doubles>(from); }
INLINE void store(float* to, Floats value) { store_bits(to, value); }
INLINE void store(double* to, Doubles value) { store_bits(to, value); }

// Compilers split a widening conversion into halves, so x86 names the one instruction.
INLINE Words widen(HalfWords bits) {
#if defined(__AVX512F__)
  return (Words)_mm512_cvtepu16_epi32((__m256i)bits);
#elif defined(__AVX2__) && defined(__F16C__)
  return (Words)_mm256_cvtepu16_epi32((__m128i)bits);
#else
  return __builtin_convertvector(bits, Words);
#endif
}

INLINE Floats load(const BFloat16* from) { return (Floats)(widen(load_bits<HalfWords>(from)) << 16); }

INLINE void store(BFloat16* to, Floats value) {
  Words bits = (Words)value;
  Words nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  store_bits(to, __builtin_convertvector(value == value ? nearest_even : Words{} + 0x7fc0, HalfWords));
}

#if defined(__AVX512F__)
INLINE Floats load(const Float16* from) { return _mm512_cvtph_ps(load_bits<__m256i>(from)); }
INLINE void store(Float16* to, Floats value) { store_bits(to, _mm512_cvtps_ph(value, 0)); }
#elif defined(__AVX2__) && defined(__F16C__)
INLINE Floats load(const Float16* from) { return _mm256_cvtph_ps(load_bits<__m128i>(from)); }
INLINE void store(Float16* to, Floats value) { store_bits(to, _mm256_cvtps_ph(value, 0)); }
#else
#if defined(__aarch64__)
using NativeHalf = __fp16;
#else
using NativeHalf = _Float16;
#endif
INLINE Floats load(const Float16* from) {
  NativeHalf halves[kLanes<float>];
  std::memcpy(halves, from, sizeof halves);
  Floats value;
  for (int lane = 0; lane < kLanes<float>; ++lane) value[lane] = halves[lane];
  return value;
}
INLINE void store(Float16* to, Floats value) {
  NativeHalf halves[kLanes<float>];
  for (int lane = 0; lane < kLanes<float>; ++lane) halves[lane] = NativeHalf(value[lane]);
  std::memcpy(to, halves, sizeof halves);
}
#endif

// A lane count is Full, or an int for the last few values. Missing lanes load as 0.
struct Full {};

template <class T> INLINE Vector<T> load(const T* from, Full) { return load(from); }
template <class T> INLINE void store(T* to, Vector<T> value, Full) { store(to, value); }

template <class T>
INLINE Vector<T> load(const T* from, int count) {
  T padded[kLanes<T>] = {};
#if defined(__AVX512BW__)
  __m512i bytes = _mm512_maskz_loadu_epi8((uint64_t{1} << count * sizeof(T)) - 1, from);
  std::memcpy(padded, &bytes, sizeof padded);
#else
  std::memcpy(padded, from, count * sizeof(T));
#endif
  return load(padded);
}

template <class T>
INLINE void store(T* to, Vector<T> value, int count) {
  T padded[kVectorBytes / sizeof(T)] = {};
  store(padded, value);
#if defined(__AVX512BW__)
  _mm512_mask_storeu_epi8(to, (uint64_t{1} << count * sizeof(T)) - 1, load_bits<__m512i>(padded));
#else
  std::memcpy(to, padded, count * sizeof(T));
#endif
}

// `value`, with `filler` in the missing lanes.
template <class V> INLINE V pad(V value, V, Full) { return value; }
template <class V>
INLINE V pad(V value, V filler, int count) {
  V lanes{};
  for (unsigned lane = 0; lane < sizeof(V) / sizeof(value[0]); ++lane) lanes[lane] = lane;
  return lanes < splat(std::decay_t<decltype(value[0])>(count)) ? value : filler;
}

// Calls body(index, lane count) over [0, length).
template <class T, class Body>
INLINE void for_vectors(int64_t length, Body body) {
  int64_t index = 0;
  for (; index + kLanes<T> <= length; index += kLanes<T>) body(index, Full{});
  if (index < length) body(index, int(length - index));
}

// Both return `a` where either is NaN.
template <class V> INLINE V minimum(V a, V b) { return b < a ? b : a; }
template <class V> INLINE V maximum(V a, V b) { return b > a ? b : a; }

template <class V>
INLINE double sum_lanes(V value) {
  typedef std::decay_t<decltype(value[0])> Quarter __attribute__((vector_size(16)));
  Quarter quarters[sizeof(V) / 16], sum{};
  std::memcpy(quarters, &value, sizeof value);
  for (Quarter quarter : quarters) sum += quarter;
  if constexpr (sizeof(sum[0]) == 8) return sum[0] + sum[1];
  else return (sum[0] + sum[1]) + (sum[2] + sum[3]);
}

// exp(x) = power·(1 + excess), for x up to 88. Below -87 it is exp(-87).
INLINE void split_exp(Floats x, Floats& power, Floats& excess) {
  x = maximum(x, splat(-87.0f));
  Floats shifted = x * 1.44269504f + 12582912.0f;  // 1.5·2²³ pushes the fraction out
  Floats whole = shifted - 12582912.0f;
  Floats r = x - whole * 0.693359375f + whole * 2.12194440e-4f;  // ln 2, in two parts
  Floats series = ((r * (1.0f / 5040) + 1.0f / 720) * r + 1.0f / 120) * r + 1.0f / 24;
  excess = ((series * r + 1.0f / 6) * r + 0.5f) * r * r + r;
  power = (Floats)(((Words)shifted + 127) << 23);
}

INLINE Floats exp(Floats x) {
  Floats power, excess;
  split_exp(x, power, excess);
  return power * excess + power;
}

INLINE Floats expm1(Floats x) {
  Floats power, excess;
  split_exp(x, power, excess);
  return power * excess + (power - 1.0f);
}

// For positive normal x; NaN stays NaN.
INLINE Floats log(Floats x) {
  Ints exponent = ((Ints)x - 0x3f3504f3) >> 23;  // leaves a mantissa from √½ to √2
  Floats mantissa = (Floats)((Words)x - ((Words)exponent << 23));
  Floats s = (mantissa - 1.0f) / (mantissa + 1.0f), s2 = s * s;  // log m = 2·atanh s
  Floats series = (((s2 * (2.0f / 9) + 2.0f / 7) * s2 + 2.0f / 5) * s2 + 2.0f / 3) * s2 + 2.0f;
  Floats result = __builtin_convertvector(exponent, Floats) * 0.693147181f + series * s;
  return x == x ? result : x;
}

template <class Function>
INLINE Doubles each_lane(Doubles x, Function function) {
  for (int lane = 0; lane < kLanes<double>; ++lane) x[lane] = function(x[lane]);
  return x;
}

INLINE Doubles exp(Doubles x) { return each_lane(x, [](double v) { return std::exp(v); }); }
INLINE Doubles expm1(Doubles x) { return each_lane(x, [](double v) { return std::expm1(v); }); }
INLINE Doubles log(Doubles x) { return each_lane(x, [](double v) { return std::log(v); }); }

}  // namespace leanseg
