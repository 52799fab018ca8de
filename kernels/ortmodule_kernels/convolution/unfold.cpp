// Between channels-last images and the matrix with one row for each window, which makes a convolution a product.
// A row holds the window's pixels in order, each with all its channels. Define ELEMENT, the type of the images.
#define OPERAND float
#include "gemm.h"
#include "images.h"
using namespace gemm;

using Element = ELEMENT;

// Null stands for zeros.
SIMD_INLINE void copy(const Element* from, Element* to, i64 count) {
  if (sizeof(Element) == 2 && count % 2) {
    if (count--, from) to[count] = from[count];
    else to[count] = {};
  }
  auto *source = (const float*)from, *end = (const float*)(to + count);
  for (float* target = (float*)to; target < end; target += LANES, source += from ? LANES : 0) {
    int lanes = lanes_of(end - target);
    store(target, from ? load(source, lanes) : vfloat{}, lanes);
  }
}

extern "C" void unfold(const Windows* given, const Element* images, Element* matrix, int threads) {
  const Windows w = *given;
#pragma omp parallel for num_threads(threads) schedule(static) firstprivate(w)
  for (i64 row = 0; row < w.batch * w.down.result_size; row++) {
    const Element* image = images + row / w.down.result_size * w.image_size();
    const i64 top = w.down.origin(row % w.down.result_size), run = w.across.taps * w.channels;
    Element* to = matrix + row * w.across.result_size * w.down.taps * run;
    for (i64 j = 0; j < w.across.result_size; j++) {
      i64 left = w.across.origin(j);
      bool adjacent = w.across.dilation == 1 && left >= 0 && left + w.across.taps <= w.across.size;
      for (i64 i = 0; i < w.down.taps; i++, to += run) {
        i64 y = top + i * w.down.dilation;
        auto pixel = [&](i64 x) {
          return w.down.holds(y) && w.across.holds(x) ? image + (y * w.across.size + x) * w.channels : nullptr;
        };
        if (adjacent) copy(pixel(left), to, run);
        else
          for (i64 tap = 0; tap < w.across.taps; tap++)
            copy(pixel(left + tap * w.across.dilation), to + tap * w.channels, w.channels);
      }
    }
  }
}

// Each pixel becomes the sum of its places in a float32 matrix. `scratch` holds an image row for each thread.
extern "C" void fold(const Windows* given, const float* matrix, Element* images, float* scratch, int threads) {
  const Windows w = *given;
  const i64 row_size = w.across.size * w.channels, run = w.across.taps * w.channels;
#pragma omp parallel for num_threads(threads) schedule(static) firstprivate(w)
  for (i64 row = 0; row < w.batch * w.down.size; row++) {
    float* sums = scratch + omp_get_thread_num() * row_size;
    __builtin_memset(sums, 0, row_size * sizeof *sums);
    for (i64 i = 0; i < w.down.taps; i++) {
      i64 offset = row % w.down.size + w.down.padding - i * w.down.dilation, result = offset / w.down.stride;
      if (offset < 0 || offset % w.down.stride || result >= w.down.result_size) continue;
      i64 window = (row / w.down.size * w.down.result_size + result) * w.across.result_size;
      for (i64 j = 0; j < w.across.result_size; j++)
        for (i64 tap = 0; tap < w.across.taps; tap++) {
          i64 x = w.across.origin(j) + tap * w.across.dilation;
          if (!w.across.holds(x)) continue;
          const float* from = matrix + ((window + j) * w.down.taps + i) * run + tap * w.channels;
          float* to = sums + x * w.channels;
          for_vectors(w.channels, [&](i64 c, int n) INLINE { store(to + c, load(to + c, n) + load(from + c, n), n); });
        }
    }
    for_vectors(row_size, [&](i64 at, int n) INLINE { store(images + row * row_size + at, load(sums + at, n), n); });
  }
}

// From [batch, rows, columns] to [batch, columns, rows], which ATen's copy does an element at a time.
extern "C" void swap_axes(const float* from, float* to, i64 batch, i64 rows, i64 columns, int threads) {
#pragma omp parallel for num_threads(threads) schedule(static)
  for (i64 first = 0; first < batch * rows * columns; first += rows * columns)
    for (i64 i = 0; i < rows; i += LANES)
      for (i64 j = 0; j < columns; j += LANES) {
        int height = lanes_of(rows - i), width = lanes_of(columns - j);
        vfloat block[LANES];
#pragma GCC unroll 16
        for (int r = 0; r < LANES; r++)
          block[r] = r < height ? load(from + first + (i + r) * columns + j, width) : vfloat{};
        transpose(block);
#pragma GCC unroll 16
        for (int c = 0; c < LANES; c++)
          if (c < width) store(to + first + (j + c) * rows + i, block[c], height);
      }
}
