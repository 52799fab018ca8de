// Vectors of the machine's width, in GCC and Clang vector extensions: AVX-512, AVX2, NEON or whatever else there is.
// Arithmetic, comparisons, `mask ? a : b` and `v[lane]` are the language's own. No system header is included,
// because <immintrin.h> alone takes longer to compile than a kernel.
#pragma once

#define INLINE __attribute__((always_inline))  // for a lambda
#define SIMD_INLINE static inline INLINE

#if defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512VL__)
#define SIMD_AVX512 1
#define SIMD_LANES 16
#elif defined(__AVX2__)
#define SIMD_AVX2 1
#define SIMD_LANES 8
#else
#define SIMD_LANES 4
#endif

namespace simd {

using u8 = unsigned char;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

// Storage types: `load` widens them to float and `store` rounds to nearest even.
struct bf16 { u16 bits; };
struct f16 { u16 bits; };

constexpr int LANES = SIMD_LANES;
constexpr float INF = __builtin_inff();
constexpr float NOT_A_NUMBER = __builtin_nanf("");

typedef float vfloat __attribute__((vector_size(4 * LANES)));
typedef i32 vint __attribute__((vector_size(4 * LANES)));  // also the result of a comparison: -1 or 0 in each lane
typedef u32 vuint __attribute__((vector_size(4 * LANES)));
typedef short vshort __attribute__((vector_size(2 * LANES)));

SIMD_INLINE vfloat splat(float x) { return x - vfloat{}; }  // subtracting keeps the sign of zero

SIMD_INLINE vint iota() {
#if SIMD_LANES == 16
  return vint{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
#elif SIMD_LANES == 8
  return vint{0, 1, 2, 3, 4, 5, 6, 7};
#else
  return vint{0, 1, 2, 3};
#endif
}

template <class To, class From>
SIMD_INLINE To convert(From x) {
#if defined(__clang__) || __GNUC__ >= 9
  return __builtin_convertvector(x, To);
#else
  To converted = {};
  for (int i = 0; i < LANES; i++) converted[i] = x[i];
  return converted;
#endif
}

SIMD_INLINE vint first_lanes(int count) { return iota() < count; }
SIMD_INLINE vfloat to_float(vint x) { return convert<vfloat>(x); }
SIMD_INLINE vfloat abs(vfloat x) { return (vfloat)((vint)x & 0x7fffffff); }
SIMD_INLINE vfloat copysign(vfloat x, vfloat sign) { return (vfloat)((vuint)abs(x) | ((vuint)sign & 0x80000000u)); }

// ---- Sixteen-bit floats ----

SIMD_INLINE vuint widen(vshort x) {
#if SIMD_AVX512 || SIMD_AVX2
  vuint wide;  // GCC would convert each half apart
  asm("vpmovzxwd %1, %0" : "=v"(wide) : "vm"(x));
  return wide;
#else
  return (vuint)convert<vint>(x) & 0xffff;
#endif
}

SIMD_INLINE vshort narrow(vuint x) {
#if SIMD_AVX512
  vshort low;
  asm("vpmovdw %1, %0" : "=v"(low) : "v"(x));
  return low;
#else
  return convert<vshort>(x);
#endif
}

// The nearest bfloat16, still as a float.
SIMD_INLINE vfloat round_to_bf16(vfloat x) {
  vuint bits = (vuint)x;
  vuint rounded = (bits + 0x7fff + ((bits >> 16) & 1)) & 0xffff0000u;
  return x == x ? (vfloat)rounded : splat(NOT_A_NUMBER);
}

#if (SIMD_AVX512 || SIMD_AVX2) && defined(__F16C__)
SIMD_INLINE vfloat from_f16_bits(vuint half) {
  vfloat x;
  asm("vcvtph2ps %1, %0" : "=v"(x) : "v"(narrow(half)));
  return x;
}

SIMD_INLINE vuint to_f16_bits(vfloat x) {
  vshort half;
  asm("vcvtps2ph $0, %1, %0" : "=v"(half) : "v"(x));
  return widen(half);
}
#else
SIMD_INLINE vfloat from_f16_bits(vuint half) {
  vint magnitude = (vint)(half & 0x7fff);
  vint normal = (magnitude << 13) + (magnitude >= 0x7c00 ? vint{} + (224 << 23) : vint{} + (112 << 23));
  vfloat value = magnitude < 0x400 ? to_float(magnitude) * 0x1p-24f : (vfloat)normal;
  return (vfloat)((vuint)value | ((half & 0x8000) << 16));
}

SIMD_INLINE vuint to_f16_bits(vfloat x) {
  vfloat size = abs(x);
  vuint bits = (vuint)size;
  vuint normal = (bits - (112u << 23) + 0xfff + ((bits >> 13) & 1)) >> 13;
  vuint subnormal = (vuint)(size + 0.5f) - (126u << 23);  // the addition rounds to a multiple of 2^-24
  vuint half = size < 0x1p-14f ? subnormal : normal;
  half = size >= 65520.f ? vuint{} + 0x7c00 : half;
  half = x == x ? half : vuint{} + 0x7e00;
  return half | (((vuint)x >> 16) & 0x8000);
}
#endif

SIMD_INLINE vfloat round_to_f16(vfloat x) { return from_f16_bits(to_f16_bits(x)); }

// ---- Loads and stores. Any alignment. With `count` (0 to LANES) the other lanes load as zero and are not touched. ----

// AddressSanitizer does not see a masked move, so it gets a plain read of each end.
SIMD_INLINE void show_to_sanitizer(const void* p, int bytes) {
#ifdef __SANITIZE_ADDRESS__
  if (bytes) (void)(((const volatile u8*)p)[0] + ((const volatile u8*)p)[bytes - 1]);
#endif
}

SIMD_INLINE vfloat load(const float* p, int count = LANES) {
  vfloat x = {};
  if (__builtin_constant_p(count) && count == LANES) return __builtin_memcpy(&x, p, sizeof x), x;
  show_to_sanitizer(p, 4 * count);
#if SIMD_AVX512
  return __builtin_ia32_loadups512_mask(p, x, (1u << count) - 1);
#elif SIMD_AVX2
  return __builtin_ia32_maskloadps256((const vfloat*)p, first_lanes(count));
#else
  return __builtin_memcpy(&x, p, 4 * count), x;
#endif
}

// GCC would load the vector anew for each use, and loads would then set the pace of a product.
SIMD_INLINE vfloat in_register(vfloat x) {
#ifdef __x86_64__
  asm("" : "+v"(x));
#endif
  return x;
}

SIMD_INLINE void store(float* p, vfloat x, int count = LANES) {
  if (__builtin_constant_p(count) && count == LANES) return (void)__builtin_memcpy(p, &x, sizeof x);
  show_to_sanitizer(p, 4 * count);
#if SIMD_AVX512
  __builtin_ia32_storeups512_mask(p, x, (1u << count) - 1);
#elif SIMD_AVX2
  __builtin_ia32_maskstoreps256((vfloat*)p, first_lanes(count), x);
#else
  __builtin_memcpy(p, &x, 4 * count);
#endif
}

SIMD_INLINE vuint load_halves(const void* p, int count) {
  vshort x = {};
#if SIMD_AVX512
  if (!__builtin_constant_p(count)) {
    show_to_sanitizer(p, 2 * count);
    asm("vmovdqu16 %1, %0%{%2%}%{z%}" : "=v"(x) : "m"(*(const char(*)[sizeof x])p), "Yk"((u16)((1u << count) - 1)));
    return widen(x);
  }
#endif
  __builtin_memcpy(&x, p, 2 * count);
  return widen(x);
}

SIMD_INLINE void store_halves(void* p, vuint bits, int count) {
  vshort x = narrow(bits);
#if SIMD_AVX512
  if (!__builtin_constant_p(count)) {
    show_to_sanitizer(p, 2 * count);
    asm("vmovdqu16 %1, %0%{%2%}" : "+m"(*(char(*)[sizeof x])p) : "v"(x), "Yk"((u16)((1u << count) - 1)));
    return;
  }
#endif
  __builtin_memcpy(p, &x, 2 * count);
}

SIMD_INLINE vfloat load(const bf16* p, int count = LANES) { return (vfloat)(load_halves(p, count) << 16); }
SIMD_INLINE vfloat load(const f16* p, int count = LANES) { return from_f16_bits(load_halves(p, count)); }
SIMD_INLINE void store(bf16* p, vfloat x, int count = LANES) { store_halves(p, (vuint)round_to_bf16(x) >> 16, count); }
SIMD_INLINE void store(f16* p, vfloat x, int count = LANES) { store_halves(p, to_f16_bits(x), count); }

// Booleans load as, and are stored from, comparison masks.
SIMD_INLINE vint load(const bool* p, int count = LANES) {
  typedef u8 vbyte __attribute__((vector_size(LANES)));
  vbyte x = {};
  __builtin_memcpy(&x, p, count);
#if SIMD_AVX512
  vint wide;
  asm("vpmovzxbd %1, %0" : "=v"(wide) : "vm"(x));
  return wide != 0;
#else
  return convert<vint>(x) != 0;
#endif
}

SIMD_INLINE void store(bool* p, vint mask, int count = LANES) {
  typedef u8 vbyte __attribute__((vector_size(LANES)));
  vbyte x = convert<vbyte>(mask & 1);
  __builtin_memcpy(p, &x, count);
}

// One element, widened.
SIMD_INLINE float load_one(const float* p) { return *p; }
SIMD_INLINE float load_one(const bf16* p) {
  u32 bits = (u32)p->bits << 16;
  float x;
  return __builtin_memcpy(&x, &bits, sizeof x), x;
}
SIMD_INLINE float load_one(const f16* p) { return from_f16_bits(vuint{} + p->bits)[0]; }

// ---- Reductions across lanes ----

// Unlike `a > b ? a : b`, these give NaN if either operand is NaN.
SIMD_INLINE vfloat maximum(vfloat a, vfloat b) { return a == a ? (a > b ? a : b) : a; }
SIMD_INLINE vfloat minimum(vfloat a, vfloat b) { return a == a ? (a < b ? a : b) : a; }

// Lane i takes the value of lane i ^ distance.
template <int distance>
SIMD_INLINE vfloat swap_lanes(vfloat x) {
#ifdef __clang__
  vfloat swapped;
  for (int i = 0; i < LANES; i++) swapped[i] = x[i ^ distance];
  return swapped;
#else
  return __builtin_shuffle(x, iota() ^ distance);
#endif
}

template <int distance = LANES / 2, class Combine>
SIMD_INLINE float reduce(vfloat x, Combine combine) {
  x = combine(x, swap_lanes<distance>(x));
  if constexpr (distance == 1) return x[0];
  else return reduce<distance / 2>(x, combine);
}

SIMD_INLINE float reduce_sum(vfloat x) { return reduce(x, [](vfloat a, vfloat b) { return a + b; }); }
SIMD_INLINE float reduce_max(vfloat x) { return reduce(x, [](vfloat a, vfloat b) { return maximum(a, b); }); }
SIMD_INLINE float reduce_min(vfloat x) { return reduce(x, [](vfloat a, vfloat b) { return minimum(a, b); }); }

// ---- Functions. Each is within a few units in the last place, never decreases, and has libm's special values. ----

SIMD_INLINE vfloat polynomial(vfloat, float constant) { return splat(constant); }

// Coefficients from the constant term upwards.
template <class... Floats>
SIMD_INLINE vfloat polynomial(vfloat x, float constant, Floats... higher) {
  return polynomial(x, higher...) * x + constant;
}

SIMD_INLINE vfloat sqrt(vfloat x) {
#if SIMD_AVX512 || SIMD_AVX2
  asm("vsqrtps %1, %0" : "=v"(x) : "v"(x));
#elif defined(__aarch64__)
  asm("fsqrt %0.4s, %1.4s" : "=w"(x) : "w"(x));
#else
  for (int i = 0; i < LANES; i++) x[i] = __builtin_sqrtf(x[i]);
#endif
  return x;
}

constexpr float ROUNDER = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits

// The coefficients of exp and log are those of Cephes.
SIMD_INLINE vfloat exp(vfloat x) {
  vint vanishes = x < -104.f;  // masked scores skip the slow path that some processors take on underflow
  x = vanishes ? vfloat{} : x;
  x = 89.f < x ? splat(89.f) : x;
  vfloat shifted = x * 1.44269504088896341f + ROUNDER;
  vfloat n = shifted - ROUNDER;
  vfloat r = x - n * 0.693359375f + n * 2.12194440e-4f;
  vfloat tail = polynomial(r, 5.0000001201e-1f, 1.6666665459e-1f, 4.1665795894e-2f, 8.3334519073e-3f, 1.3981999507e-3f,
                           1.9875691500e-4f);
  vfloat y = (r * r * tail + r) + 1.f;  // Horner's rule to the end would not be monotone
#if SIMD_AVX512
  asm("vscalefps %2, %1, %0" : "=v"(y) : "v"(y), "v"(n));
#else
  vint power = (vint)shifted - (vint)splat(ROUNDER), half = power >> 1;  // 2^n itself may not be a float
  y = y * (vfloat)((vuint)(half + 127) << 23) * (vfloat)((vuint)(power - half + 127) << 23);
#endif
  return vanishes ? vfloat{} : y;
}

SIMD_INLINE vfloat log(vfloat x) {
  constexpr int ROOT_HALF = 0x3f3504f3;
  vint subnormal = x < 0x1p-126f;
  vuint bits = (vuint)(subnormal ? x * 0x1p23f : x) - ROOT_HALF;
  vfloat n = to_float(((vint)bits >> 23) - (subnormal & 23));
  vfloat r = (vfloat)((bits & 0x7fffff) + ROOT_HALF) - 1.f;
  vfloat tail = polynomial(r, -0.5f, 3.3333331174e-1f, -2.4999993993e-1f, 2.0000714765e-1f, -1.6668057665e-1f,
                           1.4249322787e-1f, -1.2420140846e-1f, 1.1676998740e-1f, -1.1514610310e-1f, 7.0376836292e-2f);
  vfloat y = (r * r * tail - n * 2.12194440e-4f + r) + n * 0.693359375f;
  y = x < INF ? y : x;
  y = x == 0.f ? splat(-INF) : y;
  return x < 0.f ? splat(NOT_A_NUMBER) : y;
}

// 2^x for |x| < 126 only, which saves half the work of exp.
SIMD_INLINE vfloat moderate_exp2(vfloat x) {
  vfloat shifted = x + ROUNDER;
  vfloat y = polynomial(x - (shifted - ROUNDER), 1.f, 0.693147004f, 0.240222469f, 0.0555071123f, 0.00967129413f,
                        0.0013269406f);
  return (vfloat)((vuint)y + ((vuint)shifted << 23));
}

// Away from zero, tanh and erf compute their distance from 1. One formula for the whole range would be a few units off
// there, which is all that is left in `1 - erf(x)`. The coefficients are minimax fits. NaN takes the near branch.
SIMD_INLINE vfloat tanh(vfloat x) {
  vfloat size = abs(x), s = x * x;
  vfloat near = size + size * (s * polynomial(s, -0.333332807f, 0.133314058f, -0.0537365153f, 0.0206281673f,
                                              -0.0056922962f));
  vfloat far = 1.f - 2.f / (moderate_exp2((size < 10.f ? size : splat(10.f)) * 2.88539008f) + 1.f);
  return copysign(size > 0.625f ? far : near, x);
}

SIMD_INLINE vfloat erf(vfloat x) {
  vfloat size = abs(x);
  vfloat near = size + size * polynomial(x * x, 0.12837917f, -0.3761262f, 0.11283379f, -0.026834335f, 0.0051131565f,
                                         -0.0006737573f);
  vfloat beyond = (size < 4.f ? size : splat(4.f)) - 0.75f;
  vfloat far = 1.f - moderate_exp2(polynomial(beyond, -1.7916361f, -3.211231f, -1.1657451f, -0.075449854f,
                                              0.017158354f, -0.0026591104f, 0.00019563641f));
  return copysign(size > 0.75f ? far : near, x);
}

SIMD_INLINE vfloat sigmoid(vfloat x) { return 1.f / (1.f + exp(-x)); }

// ---- Random numbers: a pure function of a seed and an element's index. rng.py defines them. ----

template <class Bits>
SIMD_INLINE Bits scramble(Bits x, Bits key) {
  x = ((x ^ (x >> 17)) * 0xed5ad4bbu) ^ key;
  x = (x ^ (x >> 11)) * 0xac4c1b51u;
  x = (x ^ (x >> 15)) * 0x31848babu;
  return x ^ (x >> 14);
}

struct RandomKey { u32 offset, key; };

SIMD_INLINE RandomKey random_key(u64 seed) {
  u32 low = seed, high = seed >> 32;
  u32 offset = scramble(low + 0x9e3779b9u, high);
  return {offset, scramble(high + 0x9e3779b9u, offset)};
}

// 32 random bits for each of the indices whose low and high words are given.
SIMD_INLINE vuint random_bits(RandomKey key, vuint low, vuint high) { return scramble(low + key.offset, high + key.key); }

// The same for the elements index, index + 1, ...
SIMD_INLINE vuint random_bits(RandomKey key, u64 index) {
  vuint low = (u32)index + (vuint)iota();
  return random_bits(key, low, (u32)(index >> 32) - (vuint)(low < (u32)index));
}

SIMD_INLINE i32 drop_threshold(double p) { return (i32)(p * 0x1p24 + 0.5); }

// Which of the elements index, index + 1, ... dropout keeps.
SIMD_INLINE vint keep_mask(RandomKey key, u64 index, i32 threshold) {
  return (vint)(random_bits(key, index) >> 8) >= threshold;
}

}  // namespace simd
