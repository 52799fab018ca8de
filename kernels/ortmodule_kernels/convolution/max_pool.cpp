// Max pooling of channels-last images. Backward finds the maxima again, so no indices are kept. Define ELEMENT.
#include "simd.h"
using namespace simd;

using Element = ELEMENT;

#define INLINE __attribute__((always_inline))

struct Axis {
  i64 size, result_size, taps, stride, padding, dilation;

  // The positions inside the image that the window of result `at` covers: first, first + dilation, ... below end.
  struct Range { i64 first, end; };
  Range window(i64 at) const {
    i64 first = at * stride - padding, end = first + (taps - 1) * dilation + 1;
    while (first < 0) first += dilation;
    return {first, end < size ? end : size};
  }
};

struct Problem {
  i64 batch, channels;
  Axis down, across;

  i64 image_size() const { return down.size * across.size * channels; }

  // visit(channel, lanes). Whole vectors are apart because masked accesses are slow to forward.
  template <class Visit>
  INLINE void for_channels(Visit visit) const {
    i64 c = 0;
    for (; c + LANES <= channels; c += LANES) visit(c, LANES);
    if (c < channels) visit(c, channels - c);
  }

  // visit(offset of a pixel in its image, its number in the window)
  template <class Visit>
  INLINE void for_window(Axis::Range rows, Axis::Range columns, Visit visit) const {
    int tap = 0;
    for (i64 y = rows.first; y < rows.end; y += down.dilation)
      for (i64 x = columns.first; x < columns.end; x += across.dilation) visit((y * across.size + x) * channels, tap++);
  }

  // As in ATen, the first of equal values wins, and the last NaN.
  INLINE vfloat find_maximum(const Element* image, Axis::Range rows, Axis::Range columns, int lanes, vint& winner) const {
    vfloat best = splat(-INF);
    winner = vint{};
    for_window(rows, columns, [&](i64 at, int tap) INLINE {
      __builtin_prefetch(image + at + down.stride * across.size * channels, 0, 2);
      vfloat value = load(image + at, lanes);
      winner = value > best ? vint{} + tap : winner;
      winner = value == value ? winner : vint{} + tap;
      best = value > best ? value : best;
      best = value == value ? best : value;
    });
    return best;
  }
};

extern "C" void forward(const Problem* given, const Element* x, Element* y, int threads) {
  const Problem p = *given;
#pragma omp parallel for num_threads(threads) schedule(static) firstprivate(p)
  for (i64 row = 0; row < p.batch * p.down.result_size; row++) {
    const Element* image = x + row / p.down.result_size * p.image_size();
    Axis::Range rows = p.down.window(row % p.down.result_size);
    for (i64 j = 0; j < p.across.result_size; j++) {
      Axis::Range columns = p.across.window(j);
      Element* pixel = y + (row * p.across.result_size + j) * p.channels;
      p.for_channels([&](i64 c, int lanes) INLINE {
        vint winner;
        store(pixel + c, p.find_maximum(image + c, rows, columns, lanes, winner), lanes);
      });
    }
  }
}

extern "C" void backward(const Problem* given, const Element* x, const Element* grad, Element* x_grad, int threads) {
  const Problem p = *given;
  const i64 row_size = p.across.size * p.channels;
#pragma omp parallel for num_threads(threads) schedule(static) firstprivate(p)
  for (i64 sample = 0; sample < p.batch; sample++) {
    Element* sums = x_grad + sample * p.image_size();
    i64 cleared = 0;  // rows are zeroed just before their first use, while that leaves them in the cache
    auto clear_up_to = [&](i64 end) {
      for (; cleared < end; cleared++) __builtin_memset(sums + cleared * row_size, 0, row_size * sizeof *sums);
    };
    for (i64 i = 0; i < p.down.result_size; i++) {
      Axis::Range rows = p.down.window(i);
      clear_up_to(rows.end);
      for (i64 j = 0; j < p.across.result_size; j++) {
        Axis::Range columns = p.across.window(j);
        const Element* pixel = grad + ((sample * p.down.result_size + i) * p.across.result_size + j) * p.channels;
        p.for_channels([&](i64 c, int lanes) INLINE {
          vint winner;
          p.find_maximum(x + sample * p.image_size() + c, rows, columns, lanes, winner);
          vfloat g = load(pixel + c, lanes);
          p.for_window(rows, columns, [&](i64 at, int tap) INLINE {
            store(sums + at + c, load(sums + at + c, lanes) + (winner == tap ? g : vfloat{}), lanes);
          });
        });
      }
    }
    clear_up_to(p.down.size);
  }
}
