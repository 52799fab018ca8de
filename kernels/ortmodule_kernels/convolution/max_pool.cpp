// Max pooling of channels-last images. Backward finds the maxima again, so no indices are kept. Define ELEMENT.
#include "images.h"
using namespace simd;

using Element = ELEMENT;

// The positions inside the image that one window covers along an axis: first, first + dilation, ... below end.
struct Span {
  i64 first, end;

  Span(const Axis& axis, i64 result) : first(axis.origin(result)), end(first + (axis.taps - 1) * axis.dilation + 1) {
    while (first < 0) first += axis.dilation;
    if (end > axis.size) end = axis.size;
  }
};

// visit(offset of a pixel in its image, its number in the window)
template <class Visit>
SIMD_INLINE void for_pixels(const Windows& w, Span rows, Span columns, Visit visit) {
  int tap = 0;
  for (i64 y = rows.first; y < rows.end; y += w.down.dilation)
    for (i64 x = columns.first; x < columns.end; x += w.across.dilation)
      visit((y * w.across.size + x) * w.channels, tap++);
}

// As in ATen, the first of equal values wins, and the last NaN.
SIMD_INLINE vfloat maximum(const Windows& w, const Element* image, Span rows, Span columns, int lanes, vint& winner) {
  vfloat best = splat(-INF);
  winner = vint{};
  for_pixels(w, rows, columns, [&](i64 at, int tap) INLINE {
    __builtin_prefetch(image + at + w.down.stride * w.across.size * w.channels, 0, 2);
    vfloat value = load(image + at, lanes);
    winner = value > best ? vint{} + tap : winner;
    winner = value == value ? winner : vint{} + tap;
    best = value > best ? value : best;
    best = value == value ? best : value;
  });
  return best;
}

extern "C" void forward(const Windows* given, const Element* x, Element* y, int threads) {
  const Windows w = *given;
#pragma omp parallel for num_threads(threads) schedule(static) firstprivate(w)
  for (i64 row = 0; row < w.batch * w.down.result_size; row++) {
    const Element* image = x + row / w.down.result_size * w.image_size();
    Span rows(w.down, row % w.down.result_size);
    for (i64 j = 0; j < w.across.result_size; j++) {
      Span columns(w.across, j);
      Element* pixel = y + (row * w.across.result_size + j) * w.channels;
      for_vectors(w.channels, [&](i64 c, int lanes) INLINE {
        vint winner;
        store(pixel + c, maximum(w, image + c, rows, columns, lanes, winner), lanes);
      });
    }
  }
}

extern "C" void backward(const Windows* given, const Element* x, const Element* grad, Element* x_grad, int threads) {
  const Windows w = *given;
  const i64 row_size = w.across.size * w.channels;
#pragma omp parallel for num_threads(threads) schedule(static) firstprivate(w)
  for (i64 sample = 0; sample < w.batch; sample++) {
    Element* sums = x_grad + sample * w.image_size();
    i64 cleared = 0;  // rows are zeroed just before their first use, while that leaves them in the cache
    auto clear_up_to = [&](i64 end) {
      for (; cleared < end; cleared++) __builtin_memset(sums + cleared * row_size, 0, row_size * sizeof *sums);
    };
    for (i64 i = 0; i < w.down.result_size; i++) {
      Span rows(w.down, i);
      clear_up_to(rows.end);
      for (i64 j = 0; j < w.across.result_size; j++) {
        Span columns(w.across, j);
        const Element* pixel = grad + ((sample * w.down.result_size + i) * w.across.result_size + j) * w.channels;
        for_vectors(w.channels, [&](i64 c, int lanes) INLINE {
          vint winner;
          maximum(w, x + sample * w.image_size() + c, rows, columns, lanes, winner);
          vfloat g = load(pixel + c, lanes);
          for_pixels(w, rows, columns, [&](i64 at, int tap) INLINE {
            store(sums + at + c, load(sums + at + c, lanes) + (winner == tap ? g : vfloat{}), lanes);
          });
        });
      }
    }
    clear_up_to(w.down.size);
  }
}
