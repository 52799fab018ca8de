// What generated kernels are written in. generated/driver.cpp hands them tiles.
#pragma once

// The code is straight lines of vectors, so these few passes make it as fast as all of -O3, in much less time. Before
// version 12, GCC would forget the command line's other flags here.
#if __GNUC__ >= 12 && !defined(__clang__)
#pragma GCC optimize("O1", "expensive-optimizations", "gcse", "rerun-cse-after-loop", "schedule-insns2", "peephole2")
#pragma GCC optimize("reorder-blocks-algorithm=stc", "align-loops")
#endif

#include "simd.h"

using namespace simd;

union Number {
  i64 integer;
  double real;
};

// Rows that lie evenly spaced in every operand.
struct Tile {
  char* const* data;       // each operand's first row
  const i64* row_bytes;    // and the distance to its next
  const Number* numbers;
  float* buffers;          // the thread's own: a row for each sum over rows, then one for each spilled value
  i64 buffer_pitch;
  i64 rows, columns;
  i64 first_index, pitch;  // the linear index of the first element, and of each row past the one before

  template <class T>
  T* row(int operand, i64 row) const { return (T*)(data[operand] + row * row_bytes[operand]); }
  float* buffer(int slot) const { return buffers + slot * buffer_pitch; }
};

using Kernel = bool (*)(const Tile&);  // false if an index was out of range

#define EACH_VECTOR [&](i64 column, int count) __attribute__((always_inline))
#define EACH_FOUR [&](i64 column_a, i64 column_b, i64 column_c, i64 column_d, int count) __attribute__((always_inline))

template <class Body>
SIMD_INLINE void sweep(i64 columns, Body body) {
  i64 column = 0;
  for (; column + LANES <= columns; column += LANES) body(column, LANES);
  if (column < columns) body(column, int(columns - column));
}

// Long formulas wait on their own latency, so `four` does four vectors at a time, a step of each in turn.
template <class Four, class Body>
SIMD_INLINE void sweep(i64 columns, Four four, Body body) {
  i64 column = 0;
  for (; column + 4 * LANES <= columns; column += 4 * LANES)
    four(column, column + LANES, column + 2 * LANES, column + 3 * LANES, LANES);
  for (; column < columns; column += LANES) body(column, columns - column < LANES ? int(columns - column) : LANES);
}

// Floats and booleans are vectors even when narrow; integers are scalars.
SIMD_INLINE vint as_mask(vint x) { return x; }
SIMD_INLINE vint as_mask(bool x) { return vint{} - x; }
SIMD_INLINE vfloat as_float(vfloat x) { return x; }
SIMD_INLINE vfloat as_float(i64 x) { return splat(x); }
template <class T>
SIMD_INLINE vfloat load_narrow(const T* p) { return splat(load_one(p)); }
SIMD_INLINE vint load_narrow(const bool* p) { return as_mask(*p); }
SIMD_INLINE i64 load_narrow(const i64* p) { return *p; }
template <class T>
SIMD_INLINE T where(vint condition, T a, T b) { return condition ? a : b; }
SIMD_INLINE i64 where(vint condition, i64 a, i64 b) { return condition[0] ? a : b; }

// A product is rounded before it is added to, as in eager. Else `x * scale - max(x * scale)` could be far from zero.
SIMD_INLINE vfloat multiply(vfloat a, vfloat b) {
  vfloat product = a * b;
#if defined(__x86_64__)
  asm("" : "+v"(product));
#elif defined(__aarch64__)
  asm("" : "+w"(product));
#else
  asm("" : "+m"(product));
#endif
  return product;
}
SIMD_INLINE i64 multiply(i64 a, i64 b) { return (u64)a * b; }

SIMD_INLINE vint is_column(i64 index, i64 column) {
  return iota() == ((u64)(index - column) < LANES ? i32(index - column) : -1);
}

// The processor's own conversion, where there is one, makes bfloat16 kernels a quarter faster. Like its bfloat16
// products, it takes magnitudes below 2^-126 for zero.
SIMD_INLINE vfloat nearest_bf16(vfloat x) {
#if SIMD_AVX512 && defined(__AVX512BF16__)
  vshort bits;
  asm("vcvtneps2bf16 %1, %0" : "=v"(bits) : "v"(x));
  return (vfloat)(widen(bits) << 16);
#else
  return round_to_bf16(x);
#endif
}
SIMD_INLINE vfloat nearest_f16(vfloat x) { return round_to_f16(x); }

// Stores of values that are already rounded to their type.
template <class T, class V>
SIMD_INLINE void put(T* p, V x, int count) { store(p, x, count); }
SIMD_INLINE void put(bf16* p, vfloat x, int count) { store_halves(p, (vuint)x >> 16, count); }
SIMD_INLINE void put(i64* p, i64 x, int) { *p = x; }
SIMD_INLINE void accumulate(float* buffer, vfloat x) { store(buffer, load(buffer) + x); }

// Summed in two levels, so that the error stays small however long the row is.
struct Sum {
  vfloat total = {}, recent = {};
  __attribute__((always_inline)) void add(vfloat x, i64 column, int count) {
    if (__builtin_expect((column & 4095) == 4096 - LANES, 0)) total += recent, recent = vfloat{};
    recent += count == LANES ? x : first_lanes(count) ? x : vfloat{};
  }
  vfloat result() const { return splat(reduce_sum(total + recent)); }
};

struct Max {
  vfloat largest = splat(-INF), nan = splat(-INF);  // apart, to keep the chain of dependent instructions short
  __attribute__((always_inline)) void add(vfloat x, i64, int count) {
    if (count != LANES) x = first_lanes(count) ? x : splat(-INF);
    largest = x > largest ? x : largest;
    nan = x == x ? nan : x;
  }
  vfloat result() const { return splat(reduce_max(maximum(nan, largest))); }
};

struct Pick {
  i64 index;
  vfloat found = {};
  __attribute__((always_inline)) void add(vfloat x, i64 column, int) {
    if (__builtin_expect((u64)(index - column) < LANES, 0)) found = x;
  }
  vfloat result() const { return splat(found[index % LANES]); }
};
