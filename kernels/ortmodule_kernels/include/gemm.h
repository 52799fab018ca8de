// One thread's matrix product, out = a @ b + addend, summed in float32.
//
// A block of b is packed into panels that stay in the L2 cache, and the rows of a stream past it. Each tile of the
// result is summed in registers.
// Define OPERAND (float, bf16 or f16), the precision the factors are rounded to, before including this.
#pragma once
#include "packing.h"

namespace gemm {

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

// ---- One tile ----

constexpr int BYTES_PER_WORD = 4 * TILE_ROWS;  // that a tile fetches while it multiplies one: a line in about 24 cycles

// Walks the cache lines of a matrix that is needed next, a few at a time, while the multipliers are busy.
struct Lookahead {
  const char* run = nullptr;
  const i64* chosen = nullptr;
  i64 runs = 0, run_bytes = 0, stride = 0, offset = 0;

  Lookahead() = default;
  Lookahead(Lines m, i64 rows, i64 columns) : chosen(m.chosen) {
    bool by_row = m.column_stride == 1;
    runs = columns <= 0 || rows <= 0 ? 0 : by_row ? rows : columns;
    run_bytes = (by_row ? columns : rows) * m.item_size;
    stride = (by_row ? m.row_stride : m.column_stride) * m.item_size;
    if (runs) run = m.start().data;
  }
  i64 words() const { return runs * divide_up(run_bytes, BYTES_PER_WORD); }

  // For how many words, up to `most`, the present run goes on from `start`.
  i64 take(i64 most, const char*& start) {
    i64 count = least(most, divide_up(run_bytes - offset, BYTES_PER_WORD));
    start = run + offset;
    if ((offset += count * BYTES_PER_WORD) >= run_bytes) {
      offset = 0, runs--;
      if (chosen && runs) run += (chosen[1] - chosen[0]) * stride, chosen++;
      else run += stride;
    }
    return count;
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
  Lines addend, out;  // with chosen rows only if there is a gap between them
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

// For the tiles at the edges and at gaps.
__attribute__((noinline)) static void finish_slowly(const float* sums, const Target& to) {
#pragma GCC unroll 1
  for (int i = 0; i < to.rows; i++) {
#pragma GCC unroll 1
    for (int j = 0; j < to.columns; j += LANES) {
      int count = lanes_of(to.columns - j);
      vfloat sum = load(sums + i * TILE_COLUMNS + j);
      if (to.addend.data) with_elements(to.addend.from(i, j).start(), [&](auto* p) { sum += load(p, count); });
      with_elements(to.out.from(i, j).start(), [&](auto* p) { store(p, sum, count); });
    }
  }
}

// Packed rows lie side by side, so one register addresses them all.
template <int VECTORS, bool PACKED>
__attribute__((noinline)) static void multiply_tile(const float* const* given, const float* panel, i64 words,
                                                    const Target& to, Lookahead& soon, Lookahead& later) {
  constexpr int STEP = PACKED ? LANES : 1;
  const float* rows[TILE_ROWS];
  for (int i = 0; i < TILE_ROWS; i++) rows[i] = PACKED ? given[0] + i : given[i];
  vfloat sums[TILE_ROWS][VECTORS] = {};
  for (i64 left = words, count; left; left -= count) {
    Lookahead& ahead = soon.runs ? soon : later;
    const char* line = (const char*)panel;  // with nothing to fetch, asking for what is there costs less than a branch
    count = ahead.runs ? ahead.take(left, line) : left;
    add_products(sums, rows, STEP, panel, TILE_COLUMNS, count, [&](i64 k) INLINE {
      __builtin_prefetch(line + k * BYTES_PER_WORD, 0, 2);
    });
    for (auto& row : rows) row += count * STEP;
    panel += count * TILE_COLUMNS;
  }
  if (VECTORS < TILE_VECTORS || to.rows < TILE_ROWS || to.columns < TILE_COLUMNS || to.addend.chosen || to.out.chosen) {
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

constexpr decltype(&multiply_tile<1, false>) TILES[2][TILE_VECTORS] = {
    {multiply_tile<1, false>, multiply_tile<2, false>, multiply_tile<3, false>},
    {multiply_tile<1, true>, multiply_tile<2, true>, multiply_tile<3, true>}};

SIMD_INLINE void prefetch_tile(Matrix m, int rows, int columns) {
  for (int i = 0; i < rows; i++)
    for (int line = 0; line < columns * m.item_size; line += 64) __builtin_prefetch(m.from(i, 0).data + line, 1, 3);
}

SIMD_INLINE Lines rows_of_tile(Lines m, i64 first, int rows) {
  return m.has_gap(first, rows) ? m.from(first, 0) : Lines(m.from(first, 0).start());
}

// ---- Blocks ----

// out = a @ packed_b + addend. With `packed_a` null, the words of a are read where they are.
static void multiply_block(i64 m, i64 n, i64 words, Lines a, const float* packed_a, const float* packed_b,
                           Lines addend, Lines out, Lookahead next_b) {
  // Only the last rows fetch b's next block, or the others would push it out again.
  i64 spare_words = (divide_up(n, TILE_COLUMNS) - 1) * words;  // one tile fetches the next rows
  i64 first_ahead = spare_words ? m - (next_b.words() / spare_words + 2) * TILE_ROWS : 0;
  Lookahead idle;
  for (i64 i = 0; i < m; i += TILE_ROWS) {
    int rows = least(m - i, TILE_ROWS);
    const float* row_of[TILE_ROWS];
    for (int r = 0; r < TILE_ROWS; r++) {
      i64 row = least(i + r, m - 1);
      row_of[r] = packed_a ? panel_of((float*)packed_a, row, words, LANES) : (const float*)a.from(row, 0).start().data;
    }
    Lookahead next_a(a.from(i + rows, 0), least(m - i - rows, TILE_ROWS), words * PER_WORD);
    if (packed_a) next_a = {Matrix{(char*)(packed_a + (i + LANES) * words), 0, 1, sizeof(float)}, 1, TILE_ROWS * words};
    const Lines own_addend = rows_of_tile(addend, i, rows), own_out = rows_of_tile(out, i, rows);
    for (i64 j = 0; j < n; j += TILE_COLUMNS) {
      int columns = least(n - j, TILE_COLUMNS);
      Target to = {own_addend.from(0, j), own_out.from(0, j), rows, columns};
      prefetch_tile(to.out.start(), rows, columns);
      if (addend.row_stride && addend.data != out.data) prefetch_tile(to.addend.start(), rows, columns);
      auto multiply = TILES[packed_a != nullptr][(columns - 1) / LANES];
      multiply(row_of, packed_b + j * words, words, to, next_a, i < first_ahead ? idle : next_b);
    }
  }
}

// out = a @ b + addend for m, n, k > 0. The addend may be null, repeat one row, or be `out` itself.
static void multiply(i64 m, i64 n, i64 k, Lines a, Lines b, Lines addend, Lines out, Workspace& space) {
  bool a_is_words = a.column_stride == 1 && a.item_size == sizeof(Operand) && sizeof(Operand) * PER_WORD == 4;
  i64 depth = even_block(k, DEPTH_WORDS * PER_WORD, LANES * PER_WORD);
  i64 width = B_WORDS / (depth / PER_WORD) / TILE_COLUMNS * TILE_COLUMNS;
  bool needs_partial = k > depth && out.item_size != sizeof(float);
  i64 block_rows = even_block(m, BLOCK_ROWS, LANES);
  i64 block_columns = needs_partial ? even_block(n, BLOCK_COLUMNS, TILE_COLUMNS) : n;
  Lines partial = Matrix{(char*)space.partial, block_columns + LANES, 1, sizeof(float)};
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
          Lines result = out.from(i, j), sums = needs_partial ? partial.from(0, j - first) : result;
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
