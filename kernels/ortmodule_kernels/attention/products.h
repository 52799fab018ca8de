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
SIMD_INLINE vfloat add(vfloat a, vfloat b) { return a + b; }

// Lane i gets all lanes of `vector(i)` combined, at a fraction of the cost of reducing each by itself.
template <int COUNT = LANES, class Vector, class Combine>
SIMD_INLINE vfloat reduce_each(Vector vector, Combine combine, int first = 0) {
  if constexpr (COUNT == 1) {
    return vector(first);
  } else {
    vfloat even = reduce_each<COUNT / 2>(vector, combine, first);
    vfloat odd = reduce_each<COUNT / 2>(vector, combine, first + LANES / COUNT);
    return combine(gemm::zip(even, odd, 0), gemm::zip(even, odd, LANES / 2));
  }
}

// step(column, lanes), where the compiler knows that all but the last are whole vectors.
template <class Step>
SIMD_INLINE void each_vector(int width, Step step) {
  int column = 0;
  for (; column + LANES <= width; column += LANES) step(column, LANES);
  if (column < width) step(column, width - column);
}

// Rows of `width` values. Whatever lies outside reads as zero.
template <class T>
struct Matrix {
  T* data;
  i64 stride;
  int rows, width;

  T* row(int i) const { return data + i * stride; }
  vfloat at(int i, int column, int lanes) const { return i < rows ? load(row(i) + column, lanes) : vfloat{}; }

  // Of `count` values from `column` on.
  vfloat words_along(int i, int column, int count) const {
    vfloat x[PACK];
    UNROLLED for (int half = 0; half < PACK; half++)
      x[half] = at(i, column + half * LANES, gemm::lanes_of(count - half * LANES));
    return pair_along(x);
  }

  // step(column, count) for each vector of words in a row.
  template <class Step>
  INLINE void each_words(Step step) const {
    int column = 0;
    for (; column + PACK * LANES <= width; column += PACK * LANES) step(column, PACK * LANES);
    if (column < width) step(column, width - column);
  }
};

// For a product that sums along the rows of x: x is its left operand.
template <class T>
SEPARATE void pack_along(Word* packed, int stride, const Matrix<T> x) {
  x.each_words([=](int column, int count) INLINE {
    for (int i = 0; i < round_up(x.rows, PANEL_ROWS); i++)
      store(packed + i * stride + column / PACK, x.words_along(i, column, count));
  });
}

// For a product that sums across the rows of x: x is its right operand, or its left one transposed.
template <class T>
SEPARATE void pack_across(Word* packed, int stride, const Matrix<T> x) {
  each_vector(x.width, [=](int column, int lanes) INLINE {
    for (int word = 0; word * PACK < round_up(x.rows, PANEL_ROWS); word++) {
      vfloat rows[PACK];
      UNROLLED for (int i = 0; i < PACK; i++) rows[i] = x.at(word * PACK + i, column, lanes);
      store(packed + word * stride + column, pair_across(rows));
    }
  });
}

// For a product that sums along the rows of x: x is its right operand, transposed.
SEPARATE static void pack_transposed(Word* packed, int stride, const Matrix<Element> x) {
  for (int row = 0; row < x.rows; row += LANES)
    x.each_words([=](int column, int count) INLINE {
      vfloat square[LANES];
      UNROLLED for (int i = 0; i < LANES; i++) square[i] = x.words_along(row + i, column, count);
      gemm::transpose(square);
      UNROLLED for (int i = 0; i < LANES; i++) store(packed + (column / PACK + i) * stride + row, square[i]);
    });
}

struct Uniform {
  float scale;
  float operator()(int) const { return scale; }
};

// Fills each row i of `x` with scale(i) * sums; with no sums, zeros.
template <class T, class Scale>
SEPARATE void unpack(const Matrix<T> x, const float* sums, int stride, Scale scale) {
  for (int i = 0; i < x.rows; i++)
    each_vector(x.width, [=, factor = scale(i)](int column, int lanes) INLINE {
      store(x.row(i) + column, sums ? load(sums + i * stride + column) * factor : vfloat{}, lanes);
    });
}

SEPARATE static void add_rows(const Matrix<float> x, const float* terms, i64 stride) {
  for (int i = 0; i < x.rows; i++)
    each_vector(x.width, [=](int column, int lanes) INLINE {
      store(x.row(i) + column, load(x.row(i) + column, lanes) + load(terms + i * stride + column, lanes), lanes);
    });
}

// Pairs of cache lines that will be needed soon. A head's rows lie far apart, and the processor does not foresee them.
// Products fetch them at about the pace of memory, so that it works while they compute and never makes them wait.
struct Wishes {
  static constexpr int CAPACITY = 2048;
  static constexpr int PACE = 48;  // vectors multiplied for each pair
  int next = 0, end = 0;
  const char* pairs[CAPACITY];

  void clear() { next = end = 0; }

  template <class T>
  SEPARATE void add(Matrix<T> x) {
    if (next == end) clear();
    int per_row = ceil_div(x.width * sizeof(T), 128), rows = min(x.rows, (CAPACITY - end) / per_row);
    const char** added = pairs + end;
    end += rows * per_row;
    for (int pair = 0; pair < per_row; pair++)
      for (int i = 0; i < rows; i++) added[i * per_row + pair] = (const char*)x.row(i) + 128 * pair;
  }

  INLINE void grant(unsigned multiplications) {
    const int first = next, last = next = min<int>(end, first + 1 + multiplications / PACE);
    for (int i = first; i < last; i++) __builtin_prefetch(pairs[i]), __builtin_prefetch(pairs[i] + 64);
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

// Inlined, GCC runs out of registers.
template <int ROWS, int VECTORS>
SEPARATE void multiply_panel(const Product& p, int row, int column) {
  const i64 stride = p.stride, row_stride = p.left.row_stride, depth_stride = p.left.depth_stride;
  const Word *left = p.left.data + row * row_stride, *right = p.right + column;
  const Word* const end = right + ceil_div(p.depth, PACK) * stride;
  vfloat panel[ROWS][VECTORS];
  UNROLLED for (int i = 0; i < ROWS; i++) UNROLLED for (int j = 0; j < VECTORS; j++) panel[i][j] = vfloat{};
  do {
    vfloat b[VECTORS];
    UNROLLED for (int j = 0; j < VECTORS; j++) b[j] = in_register(load(right + j * LANES));
    UNROLLED for (int i = 0; i < ROWS; i++) {
      vfloat a = (vfloat)(vuint{} + *(const u32*)(left + i * row_stride));
      UNROLLED for (int j = 0; j < VECTORS; j++) panel[i][j] = multiply_add(panel[i][j], a, b[j]);
    }
    left += depth_stride, right += stride;
  } while (right < end);
  float* const sums = p.sums + row * stride + column;
  const float scale = p.scale;
  const bool accumulate = p.accumulate;
  UNROLLED for (int i = 0; i < ROWS; i++) UNROLLED for (int j = 0; j < VECTORS; j++) {
    float* sum = sums + i * stride + j * LANES;
    store(sum, accumulate ? panel[i][j] + load(sum) : panel[i][j] * scale);
  }
}

// A narrow panel takes twice the rows, to have enough sums under way.
template <int VECTORS>
SIMD_INLINE void multiply_columns(const Product& p, int column, Wishes& wishes) {
  constexpr int TALL = 2 * VECTORS <= PANEL_VECTORS ? 2 * PANEL_ROWS : PANEL_ROWS;
  for (int row = 0; row < p.rows; row += TALL) {
    wishes.grant(TALL * VECTORS * p.depth / PACK);
    if (row + PANEL_ROWS < p.rows) multiply_panel<TALL, VECTORS>(p, row, column);
    else multiply_panel<PANEL_ROWS, VECTORS>(p, row, column);
  }
}

SEPARATE static void multiply(const Product& p, Wishes& wishes) {
  for (int column = 0; column < p.width; column += PANEL_VECTORS * LANES) switch (ceil_div(p.width - column, LANES)) {
      case 1: multiply_columns<1>(p, column, wishes); break;
      case 2: multiply_columns<2>(p, column, wishes); break;
      case 3: multiply_columns<3>(p, column, wishes); break;
      default: multiply_columns<PANEL_VECTORS>(p, column, wishes);
    }
}
