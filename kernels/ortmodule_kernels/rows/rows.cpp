// Finds the rows of a matrix that are not zero, and spreads a few rows out over a matrix of zeros.
#include "simd.h"
using namespace simd;

constexpr i64 ELEMENTS_PER_THREAD = 1 << 15;

// By bits, so that NaN and subnormal numbers count whatever the processor's mode. Minus zero is zero.
template <class Bits>
static bool is_zero(const Bits* row, i64 columns) {
  constexpr i64 BLOCK = 256 / sizeof(Bits);
  if (Bits(row[0] << 1)) return false;
  for (i64 start = 0; start < columns; start += BLOCK) {
    Bits any = 0;
    if (start + BLOCK <= columns) {
#pragma omp simd reduction(| : any)
      for (i64 j = 0; j < BLOCK; j++) any |= row[start + j];
    } else {
      for (i64 j = start; j < columns; j++) any |= row[j];
    }
    if (Bits(any << 1)) return false;
  }
  return true;
}

// Writes the numbers of the rows that are not zero to `found`, which has room for all. Returns how many there are.
extern "C" i64 find_rows(const char* matrix, i64 rows, i64 columns, i64 stride, int item_size, i64* found, int threads) {
#pragma omp parallel for num_threads(threads) schedule(static, 8) if (rows * columns > 2 * ELEMENTS_PER_THREAD)
  for (i64 i = 0; i < rows; i++) {
    const char* row = matrix + i * stride * item_size;
    found[i] = item_size == 4 ? !is_zero((const u32*)row, columns) : !is_zero((const unsigned short*)row, columns);
  }
  i64 count = 0;
  for (i64 i = 0; i < rows; i++)
    if (found[i]) found[count++] = i;
  return count;
}

// out = addend, or zeros if that is null; then out[chosen] += few. `chosen` ascends, and the addend may be `out`.
// Without `few`, the chosen rows stay as they are.
template <class T>
static void spread(const T* few, const i64* chosen, i64 count, const T* addend, i64 addend_stride, T* out, i64 rows,
                   i64 columns, int threads) {
#pragma omp parallel for num_threads(threads) schedule(static) if (rows * columns > 2 * ELEMENTS_PER_THREAD)
  for (i64 i = 0; i < rows; i++) {
    i64 low = 0;
    for (i64 high = count; low < high;) {
      i64 middle = (low + high) / 2;
      if (chosen[middle] < i) low = middle + 1;
      else high = middle;
    }
    const bool is_chosen = low < count && chosen[low] == i;
    if (is_chosen && !few) continue;
    const T* own = is_chosen ? few + low * columns : nullptr;
    const T* other = addend ? addend + i * addend_stride : nullptr;
    T* target = out + i * columns;
    if (own && other) {
      i64 j = 0;
      for (; j + LANES <= columns; j += LANES) store(target + j, load(own + j) + load(other + j));
      store(target + j, load(own + j, columns - j) + load(other + j, columns - j), columns - j);
    } else if (!own && !other) {
      __builtin_memset(target, 0, columns * sizeof(T));
    } else if (other != target) {
      __builtin_memcpy(target, own ? own : other, columns * sizeof(T));
    }
  }
}

#define SPREAD(T)                                                                                                    \
  extern "C" void spread_##T(const T* few, const i64* chosen, i64 count, const T* addend, i64 addend_stride, T* out, \
                             i64 rows, i64 columns, int threads) {                                                   \
    spread(few, chosen, count, addend, addend_stride, out, rows, columns, threads);                                  \
  }
SPREAD(float)
SPREAD(bf16)
SPREAD(f16)
