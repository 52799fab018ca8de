// Copies a factor of a matrix product into the panels that gemm.h multiplies.
//
// It reads any layout and converts, so transposes and casts cost nothing extra.
// Define OPERAND (float, bf16 or f16), the precision the factors are rounded to, before including this.
#pragma once
#include "simd.h"

namespace gemm {
using namespace simd;

using Operand = OPERAND;
template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

// A word is what one lane multiplies at a time: a float or, with the instruction for it, two bfloat16s.
#if SIMD_AVX512 && defined(__AVX512BF16__)
constexpr int PER_WORD = same<Operand, bf16> ? 2 : 1;
#else
constexpr int PER_WORD = 1;
#endif

// Elements are floats or Operands, told apart by their size. One of the two strides is 1.
struct Matrix {
  char* data;
  i64 row_stride, column_stride, item_size;

  Matrix from(i64 row, i64 column) const {
    return {data + (row * row_stride + column * column_stride) * item_size, row_stride, column_stride, item_size};
  }
  Matrix transposed() const { return {data, column_stride, row_stride, item_size}; }
};

// A matrix of the `chosen` lines of another, if any are chosen. A line is a row or a column of adjacent elements.
struct Lines : Matrix {
  const i64* chosen;  // ascending

  Lines(Matrix m = {}, const i64* chosen = nullptr) : Matrix(m), chosen(chosen) {}
  Lines from(i64 row, i64 column) const {
    if (!chosen) return Matrix::from(row, column);
    if (column_stride == 1) return {Matrix::from(0, column), chosen + row};
    return {Matrix::from(row, 0), chosen + column};
  }
  Lines transposed() const { return {Matrix::transposed(), chosen}; }
  i64 line(i64 i) const { return chosen ? chosen[i] : i; }
  bool has_gap(i64 first, i64 count) const { return chosen && chosen[first + count - 1] - chosen[first] >= count; }
  // From its first line on, as if no line were left out.
  Matrix start() const { return column_stride == 1 ? Matrix::from(line(0), 0) : Matrix::from(0, line(0)); }
};

// Calls `use` with the data of `m` as a pointer of its type.
template <class Use>
SIMD_INLINE void with_elements(const Matrix& m, Use use) {
  if (same<Operand, float> || m.item_size == sizeof(float)) use((float*)m.data);
  else use((Operand*)m.data);
}

SIMD_INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
SIMD_INLINE i64 divide_up(i64 a, i64 b) { return (a + b - 1) / b; }
SIMD_INLINE int lanes_of(i64 remaining, int lanes = LANES) { return remaining < 0 ? 0 : least(remaining, lanes); }

// The size of equal blocks, each a multiple of `unit`, that cover `total` with about `limit` in each.
SIMD_INLINE i64 even_block(i64 total, i64 limit, i64 unit) {
  return divide_up(divide_up(total, divide_up(total, limit)), unit) * unit;
}

SIMD_INLINE vfloat zip(vfloat low, vfloat high, int first) {
#ifdef __clang__
  vfloat mixed;
  for (int i = 0; i < LANES; i++) mixed[i] = (i % 2 ? high : low)[first + i / 2];
  return mixed;
#else
  return __builtin_shuffle(low, high, first + (iota() >> 1) + (iota() & 1) * LANES);
#endif
}

SIMD_INLINE void transpose(vfloat (&rows)[LANES]) {
#pragma GCC unroll 4
  for (int round = 1; round < LANES; round *= 2) {
    vfloat mixed[LANES];
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) mixed[i] = zip(rows[i / 2], rows[i / 2 + LANES / 2], i % 2 * LANES / 2);
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) rows[i] = mixed[i];
  }
}

// 2 * LANES bfloat16s, those of `low` first.
template <class Vector>
SIMD_INLINE Vector to_bf16s(Vector low, Vector high) {
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(low) : "v"(low), "v"(high));
  return low;
}

template <class Source>
SIMD_INLINE vfloat load_rounded(const Source* p, int count) {
  if constexpr (same<Source, Operand>) return load(p, count);
  else return same<Operand, bf16> ? round_to_bf16(load(p, count)) : round_to_f16(load(p, count));
}

// Consecutive words of one row or column, made of `count` elements and then zeros.
template <class Source>
SIMD_INLINE vfloat words_along(const Source* p, int count) {
  if constexpr (PER_WORD == 1) return load_rounded(p, count);
  else if (same<Source, bf16> && count == 2 * LANES) return load((const float*)p);
  else return to_bf16s(load(p, lanes_of(count)), load(p + LANES, lanes_of(count - LANES)));
}

// One word of each of `count` neighbouring rows or columns. `next` is one step deeper, and has `next_count` of them.
template <class Source>
SIMD_INLINE vfloat words_across(const Source* p, int count, const Source* next, int next_count) {
  if constexpr (PER_WORD == 1) {
    return load_rounded(p, count);
  } else if constexpr (same<Source, bf16>) {
    return (vfloat)(load_halves(p, count) | load_halves(next, next_count) << 16);
  } else {
    vfloat words = to_bf16s(load(p, count), load(next, next_count));
    asm("vpermw %1, %2, %0" : "=v"(words) : "v"(words), "v"(iota() * 0x10001 + (LANES << 16)));
    return words;
  }
}

// Where packing puts the vector of columns that starts at `column`; `width` floats further on is its next word.
SIMD_INLINE float* panel_of(float* packed, u32 column, i64 words, u32 width) {
  return packed + column / width * width * words + column % width;
}

template <class Source>
static void pack_columns(const Source* source, Lines m, i64 depth, i64 columns, int width, float* packed) {
  constexpr int STEP = LANES * PER_WORD;
  const i64 words = divide_up(depth, PER_WORD), stride = m.column_stride;
  for (i64 column = 0; column < columns; column += LANES) {
    float* panel = panel_of(packed, column, words, width);
    const bool is_whole = column + LANES <= columns && !m.has_gap(column, LANES);
    for (i64 k = 0; k < depth; k += STEP, panel += LANES * width) {
      vfloat block[LANES];
      if (k + STEP <= depth && is_whole) {
        const Source* p = source + m.line(column) * stride + k;
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++, p += stride) {
          block[i] = words_along(p, STEP);
          for (unsigned line = 0; line < STEP * sizeof *p; line += 64)
            __builtin_prefetch((const char*)(p + LANES * stride) + line, 0, 2);
        }
        transpose(block);
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) store(panel + i * width, block[i]);
      } else {
        int count = lanes_of(depth - k, STEP);
#pragma GCC unroll 1
        for (int i = 0; i < LANES; i++)
          block[i] = column + i < columns ? words_along(source + m.line(column + i) * stride + k, count) : vfloat{};
        transpose(block);
#pragma GCC unroll 1
        for (int i = 0; i * PER_WORD < count; i++) store(panel + i * width, block[i]);
      }
    }
  }
}

template <class Source>
static void pack_rows(const Source* source, Lines m, i64 depth, i64 columns, int width, float* packed) {
  constexpr int GROUP = 8 * PER_WORD;  // rows read side by side, so that writes fill whole runs of a panel
  const i64 words = divide_up(depth, PER_WORD), stride = m.row_stride;
  for (i64 first = 0; first < depth; first += GROUP) {
    const bool is_whole = first + GROUP <= depth && !m.has_gap(first, GROUP);
    const Source* start = source + m.line(first) * stride;
    for (i64 column = 0; column < columns; column += LANES) {
      float* panel = panel_of(packed, column, words, width) + first / PER_WORD * width;
      if (is_whole && column + LANES <= columns) {
        const Source* p = start + column;
        for (int k = 0; k < GROUP; k += PER_WORD, p += PER_WORD * stride, panel += width) {
          for (int i = 0; i < PER_WORD; i++) __builtin_prefetch(p + (GROUP + i) * stride, 0, 2);
          __builtin_prefetch(panel + GROUP / PER_WORD * width, 1, 3);
          store(panel, words_across(p, LANES, p + stride, LANES));
        }
      } else {
        int count = lanes_of(columns - column);
        i64 end = least(first + GROUP, depth);
#pragma GCC unroll 1
        for (i64 k = first; k < end; k += PER_WORD, panel += width) {
          auto row = [&](i64 i) { return source + m.line(least(i, depth - 1)) * stride + column; };
          store(panel, words_across(row(k), count, row(k + 1), k + 1 < depth ? count : 0));
        }
      }
    }
  }
}

// Copies a depth x columns matrix into panels of `width` columns, each laid out word by word and padded with zeros.
static void pack(Lines m, i64 depth, i64 columns, int width, float* packed) {
  with_elements(m, [&](auto* source) {
    if (m.column_stride == 1) pack_rows(source, m, depth, columns, width, packed);
    else pack_columns(source, m, depth, columns, width, packed);
  });
}

}  // namespace gemm
