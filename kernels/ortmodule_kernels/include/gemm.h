// One thread's matrix product, out = a @ b + addend, summed in float32.
//
// A block of b is packed into panels that stay in the L2 cache, and the rows of a stream past it. Each tile of the
// result is summed in registers. Packing reads any layout and converts, so transposes and casts cost nothing extra.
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

#if SIMD_AVX512 || defined(__aarch64__)
constexpr int TILE_ROWS = 8;  // 24 sums in 32 registers
#else
constexpr int TILE_ROWS = 4;  // 12 sums in 16 registers
#endif
constexpr int TILE_VECTORS = 3, TILE_COLUMNS = TILE_VECTORS * LANES;

constexpr i64 DEPTH_WORDS = LANES == 16 ? 768 : 384;
constexpr i64 B_WORDS = LANES == 16 ? 120 << 10 : 48 << 10;  // under half of the L2 cache that such processors have
constexpr i64 BLOCK_ROWS = 1536, BLOCK_COLUMNS = 1536;

struct Workspace {
  float a[BLOCK_ROWS * DEPTH_WORDS];
  float b[B_WORDS];
  float partial[BLOCK_ROWS * (BLOCK_COLUMNS + LANES)];  // sums under way, when the result is too narrow to hold them
};

// Elements are floats or Operands, told apart by their size. One of the two strides is 1.
struct Matrix {
  char* data;
  i64 row_stride, column_stride, item_size;

  Matrix from(i64 row, i64 column) const {
    return {data + (row * row_stride + column * column_stride) * item_size, row_stride, column_stride, item_size};
  }
  Matrix transposed() const { return {data, column_stride, row_stride, item_size}; }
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

// ---- Packing ----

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
SIMD_INLINE float* panel_of(float* packed, i64 column, i64 words, int width) {
  return packed + column / width * width * words + column % width;
}

template <class Source>
static void pack_columns(const Source* source, i64 stride, i64 depth, i64 columns, int width, float* packed) {
  constexpr int STEP = LANES * PER_WORD;
  i64 words = divide_up(depth, PER_WORD);
  for (i64 column = 0; column < columns; column += LANES) {
    float* panel = panel_of(packed, column, words, width);
    for (i64 k = 0; k < depth; k += STEP, panel += LANES * width) {
      const Source* p = source + column * stride + k;
      vfloat block[LANES];
      if (k + STEP <= depth && column + LANES <= columns) {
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
        for (int i = 0; i < LANES; i++) block[i] = column + i < columns ? words_along(p + i * stride, count) : vfloat{};
        transpose(block);
#pragma GCC unroll 1
        for (int i = 0; i * PER_WORD < count; i++) store(panel + i * width, block[i]);
      }
    }
  }
}

template <class Source>
static void pack_rows(const Source* source, i64 stride, i64 depth, i64 columns, int width, float* packed) {
  constexpr int GROUP = 8 * PER_WORD;  // rows read side by side, so that writes fill whole runs of a panel
  i64 words = divide_up(depth, PER_WORD);
  for (i64 first = 0; first < depth; first += GROUP) {
    for (i64 column = 0; column < columns; column += LANES) {
      float* panel = panel_of(packed, column, words, width) + first / PER_WORD * width;
      const Source* p = source + first * stride + column;
      if (first + GROUP <= depth && column + LANES <= columns) {
        for (int k = 0; k < GROUP; k += PER_WORD, p += PER_WORD * stride, panel += width) {
          for (int i = 0; i < PER_WORD; i++) __builtin_prefetch(p + (GROUP + i) * stride, 0, 2);
          store(panel, words_across(p, LANES, p + stride, LANES));
        }
      } else {
        int count = lanes_of(columns - column);
        i64 end = least(first + GROUP, depth);
#pragma GCC unroll 1
        for (i64 k = first; k < end; k += PER_WORD, p += PER_WORD * stride, panel += width)
          store(panel, words_across(p, count, p + stride, k + 1 < depth ? count : 0));
      }
    }
  }
}

// Copies a depth x columns matrix into panels of `width` columns, each laid out word by word and padded with zeros.
static void pack(Matrix m, i64 depth, i64 columns, int width, float* packed) {
  with_elements(m, [&](auto* source) {
    if (m.column_stride == 1) pack_rows(source, m.row_stride, depth, columns, width, packed);
    else pack_columns(source, m.column_stride, depth, columns, width, packed);
  });
}

// ---- One tile ----

// Walks the cache lines of a matrix that is needed next, a few at a time, while the multipliers are busy.
struct Lookahead {
  const char* run = nullptr;
  i64 runs = 0, run_bytes = 0, stride = 0, offset = 0;

  Lookahead() = default;
  Lookahead(Matrix m, i64 rows, i64 columns) : run(m.data) {
    bool by_row = m.column_stride == 1;
    runs = columns <= 0 || rows <= 0 ? 0 : by_row ? rows : columns;
    run_bytes = (by_row ? columns : rows) * m.item_size;
    stride = (by_row ? m.row_stride : m.column_stride) * m.item_size;
  }
  bool step() {
    if (!runs) return false;
    __builtin_prefetch(run + offset, 0, 2);
    if ((offset += 64) >= run_bytes) offset = 0, run += stride, runs--;
    return true;
  }
};

template <class Vector>
SIMD_INLINE void multiply_add(Vector& sum, const float* a, Vector b) {
  if constexpr (PER_WORD == 1) sum += *a * b;
  else asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(vint{} + *(const i32*)a), "v"(b));
}

// visit(row, vector, sum)
template <int VECTORS, class Visit>
SIMD_INLINE void for_sums(vfloat (&sums)[TILE_ROWS][VECTORS], Visit visit) {
#pragma GCC unroll 8
  for (int i = 0; i < TILE_ROWS; i++) {
#pragma GCC unroll 4
    for (int j = 0; j < VECTORS; j++) visit(i, j, sums[i][j]);
  }
}

// sums[i] += rows[i][k * step] * panel[k * width ...] for each word k.
template <int VECTORS, class Meanwhile>
SIMD_INLINE void add_products(vfloat (&sums)[TILE_ROWS][VECTORS], const float* const* rows, i64 step,
                              const float* panel, int width, i64 words, Meanwhile meanwhile) {
  const float* a[TILE_ROWS];
  for (int i = 0; i < TILE_ROWS; i++) a[i] = rows[i];
  for (i64 k = 0, at = 0; k < words; k++, at += step, panel += width) {
    meanwhile(k);
    vfloat b[VECTORS];
#pragma GCC unroll 4
    for (int j = 0; j < VECTORS; j++) b[j] = in_register(load(panel + j * LANES));
    for_sums(sums, [&](int i, int j, vfloat& sum) INLINE { multiply_add(sum, a[i] + at, b[j]); });
  }
}

// The part of the result that a tile is, and what is added to it.
struct Target {
  Matrix addend, out;
  int rows, columns;
};

template <class Element>
SIMD_INLINE void store_whole(Element* p, vfloat x) {
  if constexpr (PER_WORD == 2 && same<Element, bf16>) {
    x = to_bf16s(x, x);
    __builtin_memcpy(p, &x, sizeof x / 2);
  } else {
    store(p, x);
  }
}

// For the tiles at the edges.
__attribute__((noinline)) static void finish_slowly(const float* sums, const Target& to) {
#pragma GCC unroll 1
  for (int i = 0; i < to.rows; i++) {
#pragma GCC unroll 1
    for (int j = 0; j < to.columns; j += LANES) {
      int count = lanes_of(to.columns - j);
      vfloat sum = load(sums + i * TILE_COLUMNS + j);
      if (to.addend.data) with_elements(to.addend.from(i, j), [&](auto* p) { sum += load(p, count); });
      with_elements(to.out.from(i, j), [&](auto* p) { store(p, sum, count); });
    }
  }
}

template <int VECTORS>
__attribute__((noinline)) static void multiply_tile(const float* const* rows, i64 step, const float* panel, i64 words,
                                                    const Target& to, Lookahead& soon, Lookahead& later) {
  vfloat sums[TILE_ROWS][VECTORS] = {};
  add_products(sums, rows, step, panel, TILE_COLUMNS, words, [&](i64 k) INLINE {
    if (k % 4 == 0 && !soon.step()) later.step();
  });
  if (VECTORS < TILE_VECTORS || to.rows < TILE_ROWS || to.columns < TILE_COLUMNS) {
    float spilled[TILE_ROWS * TILE_COLUMNS];
    for_sums(sums, [&](int i, int j, vfloat sum) INLINE { store(spilled + i * TILE_COLUMNS + j * LANES, sum); });
    return finish_slowly(spilled, to);
  }
  i64 addend_stride = to.addend.row_stride, out_stride = to.out.row_stride;
  if (to.addend.data)
    with_elements(to.addend, [&](auto* p) INLINE {
      for_sums(sums, [&](int i, int j, vfloat& sum) INLINE { sum += load(p + i * addend_stride + j * LANES); });
    });
  with_elements(to.out, [&](auto* p) INLINE {
    for_sums(sums, [&](int i, int j, vfloat sum) INLINE { store_whole(p + i * out_stride + j * LANES, sum); });
  });
}

SIMD_INLINE void prefetch_tile(Matrix m, int rows, int columns) {
  for (int i = 0; i < rows; i++)
    for (int line = 0; line < columns * m.item_size; line += 64) __builtin_prefetch(m.from(i, 0).data + line, 1, 3);
}

// ---- Blocks ----

// out = a @ packed_b + addend. With `packed_a` null, the words of a are read where they are.
static void multiply_block(i64 m, i64 n, i64 words, Matrix a, const float* packed_a, const float* packed_b,
                           Matrix addend, Matrix out, Lookahead next_b) {
  for (i64 i = 0; i < m; i += TILE_ROWS) {
    int rows = least(m - i, TILE_ROWS);
    const float* row_of[TILE_ROWS];
    for (int r = 0; r < TILE_ROWS; r++) {
      i64 row = least(i + r, m - 1);
      row_of[r] = packed_a ? panel_of((float*)packed_a, row, words, LANES) : (const float*)a.from(row, 0).data;
    }
    Lookahead next_a(a.from(i + rows, 0), least(m - i - rows, TILE_ROWS), words * PER_WORD);
    if (packed_a) next_a = {{(char*)(packed_a + (i + LANES) * words), 0, 1, sizeof(float)}, 1, TILE_ROWS * words};
    for (i64 j = 0; j < n; j += TILE_COLUMNS) {
      int columns = least(n - j, TILE_COLUMNS);
      Target to = {addend.from(i, j), out.from(i, j), rows, columns};
      prefetch_tile(to.out, rows, columns);
      if (addend.row_stride && addend.data != out.data) prefetch_tile(to.addend, rows, columns);
      auto multiply = columns > 2 * LANES ? multiply_tile<3> : columns > LANES ? multiply_tile<2> : multiply_tile<1>;
      multiply(row_of, packed_a ? LANES : 1, packed_b + j * words, words, to, next_a, next_b);
    }
  }
}

// out = a @ b + addend for m, n, k > 0. The addend may be null, repeat one row, or be `out` itself.
static void multiply(i64 m, i64 n, i64 k, Matrix a, Matrix b, Matrix addend, Matrix out, Workspace& space) {
  bool a_is_words = a.column_stride == 1 && a.item_size == sizeof(Operand) && sizeof(Operand) * PER_WORD == 4;
  i64 depth = even_block(k, DEPTH_WORDS * PER_WORD, LANES * PER_WORD);
  i64 width = B_WORDS / (depth / PER_WORD) / TILE_COLUMNS * TILE_COLUMNS;
  bool needs_partial = k > depth && out.item_size != sizeof(float);
  i64 block_rows = even_block(m, BLOCK_ROWS, LANES);
  i64 block_columns = needs_partial ? even_block(n, BLOCK_COLUMNS, TILE_COLUMNS) : n;
  Matrix partial = {(char*)space.partial, block_columns + LANES, 1, sizeof(float)};
  for (i64 i = 0; i < m; i += block_rows) {
    for (i64 first = 0; first < n; first += block_columns) {
      i64 rows = least(m - i, block_rows), end = least(first + block_columns, n);
      i64 step = even_block(end - first, width, TILE_COLUMNS);
      for (i64 d = 0; d < k; d += depth) {
        i64 deep = least(k - d, depth);
        bool packs_a = !a_is_words || deep % PER_WORD;
        if (packs_a) pack(a.from(i, d).transposed(), deep, rows, LANES, space.a);
        for (i64 j = first; j < end; j += step) {
          i64 columns = least(end - j, step);
          pack(b.from(d, j), deep, columns, TILE_COLUMNS, space.b);
          Matrix result = out.from(i, j), sums = needs_partial ? partial.from(0, j - first) : result;
          Lookahead next_b = j + step < end ? Lookahead(b.from(d, j + step), deep, least(end - j - step, step))
                                            : Lookahead(b.from(d + deep, first), least(k - d - deep, depth), step);
          multiply_block(rows, columns, divide_up(deep, PER_WORD), a.from(i, d), packs_a ? space.a : nullptr, space.b,
                         d ? sums : addend.from(i, j), d + deep < k ? sums : result, next_b);
        }
      }
    }
  }
}

// This thread's workspace, or null when memory has run out. Only the pages that are used become resident.
extern "C" int posix_memalign(void**, __SIZE_TYPE__, __SIZE_TYPE__);
extern "C" int madvise(void*, __SIZE_TYPE__, int);

static Workspace* workspace() {
  constexpr int HUGE_PAGE = 2 << 20, ADVISE_HUGE_PAGES = 14;
  static thread_local struct Owner {
    void* memory = nullptr;
    ~Owner() { __builtin_free(memory); }
  } owner;
  if (!owner.memory && !posix_memalign(&owner.memory, HUGE_PAGE, sizeof(Workspace))) {
#ifdef __linux__
    madvise(owner.memory, sizeof(Workspace), ADVISE_HUGE_PAGES);  // contiguous pages spread evenly over the L2 cache
#endif
  }
  return (Workspace*)owner.memory;
}

}  // namespace gemm
