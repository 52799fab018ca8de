// Matrix products on tiles that fit the first-level cache, and the three layouts that their operands take.
//
// Operands are made of 32-bit words. A word is one float or, where the processor multiplies bfloat16 itself, two
// bfloat16 values that are neighbours along the summed dimension. Products always accumulate in float.
#include "gemm.h"

using namespace simd;
using Element = gemm::Operand;
using Word = float;

#define UNROLLED _Pragma("GCC unroll 16")
#define SEPARATE __attribute__((noinline))

constexpr int PACK = gemm::PER_WORD;

template <class Vector>
SIMD_INLINE Vector multiply_add(Vector sum, Vector a, Vector b) {
  if constexpr (PACK == 1) sum += a * b;
  else asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

// The words (x[0][0], x[0][1]), (x[0][2], x[0][3]), ... through PACK vectors.
template <class Vector>
SIMD_INLINE Vector pair_along(const Vector* x) {
  if constexpr (PACK == 1) return x[0];
  else return gemm::to_bf16s(x[0], x[1]);
}

// The words (x[0][0], x[1][0]), (x[0][1], x[1][1]), ...
template <class Vector>
SIMD_INLINE Vector pair_across(const Vector* x) {
  Vector words = pair_along(x);
  if constexpr (PACK == 2) asm("vpermw %0, %1, %0" : "+v"(words) : "v"(iota() | (iota() + LANES) << 16));
  return words;
}

constexpr int PANEL_ROWS = 4;
#if SIMD_AVX512 || defined(__aarch64__)
constexpr int PANEL_VECTORS = 4;
#else
constexpr int PANEL_VECTORS = 3;  // sixteen registers
#endif

template <class T> SIMD_INLINE T min(T a, T b) { return a < b ? a : b; }
template <class T> SIMD_INLINE T max(T a, T b) { return a > b ? a : b; }
SIMD_INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
SIMD_INLINE i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }

// Rows of `width` values. Whatever lies outside reads as zero.
template <class T>
struct Matrix {
  T* data;
  i64 stride;
  int rows, width;

  vfloat at(int row, int column) const {
    if (row >= rows) return vfloat{};
    const T* p = data + row * stride + column;
    return column + LANES <= width ? load(p) : load(p, max(width - column, 0));
  }

  vfloat words_along(int row, int word) const {
    vfloat x[PACK];
    UNROLLED for (int i = 0; i < PACK; i++) x[i] = at(row, word * PACK + i * LANES);
    return pair_along(x);
  }
};

// For a product that sums along the rows of x: x is its left operand.
template <class T>
SEPARATE void pack_along(Word* packed, int stride, Matrix<T> x) {
  for (int row = 0; row < round_up(x.rows, PANEL_ROWS); row++)
    for (int word = 0; word * PACK < x.width; word += LANES)
      store(packed + row * stride + word, x.words_along(row, word));
}

// For a product that sums across the rows of x: x is its right operand, or its left one transposed.
template <class T>
SEPARATE void pack_across(Word* packed, int stride, Matrix<T> x) {
  for (int row = 0; row < round_up(x.rows, PANEL_ROWS); row += PACK, packed += stride)
    for (int column = 0; column < x.width; column += LANES) {
      vfloat rows[PACK];
      UNROLLED for (int i = 0; i < PACK; i++) rows[i] = x.at(row + i, column);
      store(packed + column, pair_across(rows));
    }
}

// For a product that sums along the rows of x: x is its right operand, transposed.
SEPARATE static void pack_transposed(Word* packed, int stride, Matrix<Element> x) {
  for (int row = 0; row < x.rows; row += LANES)
    for (int word = 0; word * PACK < x.width; word += LANES) {
      vfloat square[LANES];
      for (int i = 0; i < LANES; i++) square[i] = x.words_along(row + i, word);
      gemm::transpose(square);
      UNROLLED for (int i = 0; i < LANES; i++) store(packed + (word + i) * stride + row, square[i]);
    }
}

// Fills `x` with scale * sums; with no sums, zeros.
template <class T>
SEPARATE void unpack(Matrix<T> x, const float* sums, int stride, float scale) {
  for (int row = 0; row < x.rows; row++)
    for (int column = 0; column < x.width; column += LANES) {
      vfloat value = sums ? load(sums + row * stride + column) * scale : vfloat{};
      T* p = x.data + row * x.stride + column;
      column + LANES <= x.width ? store(p, value) : store(p, value, x.width - column);
    }
}

// Cache lines that will be needed soon. Products fetch a pair at each step, so that memory works while they compute.
// A head's rows lie far apart, and the processor does not foresee them.
struct Wishes {
  static constexpr int CAPACITY = 2048;
  int next = 0, end = 0;
  const char* pairs[CAPACITY];

  void clear() { next = end = 0; }

  SEPARATE void add(Matrix<Element> x) {
    int per_row = ceil_div(x.width * sizeof(Element), 128), rows = min(x.rows, (CAPACITY - end) / per_row);
    const char** added = pairs + end;
    end += rows * per_row;
    for (int pair = 0; pair < per_row; pair++)
      for (int row = 0; row < rows; row++)
        added[row * per_row + pair] = (const char*)(x.data + row * x.stride) + 128 * pair;
  }
};

struct Left {
  const Word* data;
  i64 row_stride, depth_stride;
};

struct Product {
  float* sums;  // [rows, width], with the stride of `right`
  Left left;    // [rows, depth]
  const Word* right;  // [depth, width]
  i64 stride;
  int rows, width, depth;  // rows and width round up to whole panels and vectors
  bool accumulate;
  float scale = 1;  // of the result
};

template <int VECTORS>
SEPARATE void multiply_columns(const Product p, int column, Wishes& wishes) {
  int wish = wishes.next, last_wish = wishes.end;
  for (int row = 0; row < p.rows; row += PANEL_ROWS) {
    float* sums = p.sums + row * p.stride + column;
    const Word *left = p.left.data + row * p.left.row_stride, *right = p.right + column;
    vfloat panel[PANEL_ROWS][VECTORS];
    UNROLLED for (int i = 0; i < PANEL_ROWS; i++) UNROLLED for (int j = 0; j < VECTORS; j++) panel[i][j] = vfloat{};
    for (int depth = 0; depth < p.depth; depth += PACK, left += p.left.depth_stride, right += p.stride) {
      vfloat b[VECTORS];
      UNROLLED for (int j = 0; j < VECTORS; j++) b[j] = in_register(load(right + j * LANES));
      if (wish < last_wish) {
        const char* pair = wishes.pairs[wish++];
        __builtin_prefetch(pair, 0, 2), __builtin_prefetch(pair + 64, 0, 2);
      }
      UNROLLED for (int i = 0; i < PANEL_ROWS; i++) {
        vfloat a = (vfloat)(vuint{} + *(const u32*)(left + i * p.left.row_stride));
        UNROLLED for (int j = 0; j < VECTORS; j++) panel[i][j] = multiply_add(panel[i][j], a, b[j]);
      }
    }
    UNROLLED for (int i = 0; i < PANEL_ROWS; i++) UNROLLED for (int j = 0; j < VECTORS; j++) {
      float* sum = sums + i * p.stride + j * LANES;
      store(sum, p.accumulate ? panel[i][j] + load(sum) : panel[i][j] * p.scale);
    }
  }
  wishes.next = wish;
}

static void multiply(const Product& p, Wishes& wishes) {
  for (int column = 0; column < p.width; column += PANEL_VECTORS * LANES) switch (ceil_div(p.width - column, LANES)) {
      case 1: multiply_columns<1>(p, column, wishes); break;
      case 2: multiply_columns<2>(p, column, wishes); break;
      case 3: multiply_columns<3>(p, column, wishes); break;
      default: multiply_columns<PANEL_VECTORS>(p, column, wishes);
    }
}
