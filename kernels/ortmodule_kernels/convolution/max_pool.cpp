// Max pooling of channels-last images. A place is the number of a pixel in its image. Define ELEMENT.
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

// As in ATen, the first of equal values wins, and the last NaN. `places` may be null.
extern "C" void forward(const Windows* given, const Element* x, Element* y, i32* places, int threads) {
  const Windows w = *given;
#pragma omp parallel num_threads(threads) firstprivate(w)
  {
    const Share own(w.batch * w.down.result_size * w.across.result_size);
    Cursor at(w.down.result_size, w.across.result_size, own.begin);
    for (i64 pixel = own.begin; pixel < own.end; pixel++, at.advance()) {
      const Span rows(w.down, at.y), columns(w.across, at.x);
      for_vectors(w.channels, [&](i64 c, int lanes) INLINE {
        const Element* image = x + at.sample * w.image_size() + c;
        vfloat best = splat(-INF);
        vint winner = vint{} + i32(rows.first * w.across.size + columns.first);
        for (i64 i = rows.first; i < rows.end; i += w.down.dilation)
          for (i64 j = columns.first; j < columns.end; j += w.across.dilation) {
            const i64 place = i * w.across.size + j;
            __builtin_prefetch(image + (place + w.down.stride * w.across.size) * w.channels, 0, 2);
            const vfloat value = load(image + place * w.channels, lanes);
            winner = value > best ? vint{} + i32(place) : winner;
            winner = value == value ? winner : vint{} + i32(place);
            best = value > best ? value : best;
            best = value == value ? best : value;
          }
        store(y + pixel * w.channels + c, best, lanes);
        if (places) store((float*)places + pixel * w.channels + c, (vfloat)winner, lanes);
      });
    }
  }
}

// For each position along an axis, the windows from `first` to below `end` reach around it.
struct Around {
  int first, end;

  static void find(const Axis& axis, Around* found) {
    const i64 reach = (axis.taps - 1) * axis.dilation;
    for (int position = 0, first = 0, end = 0; position < axis.size; position++) {
      while (end < axis.result_size && axis.origin(end) <= position) end++;
      while (first < end && axis.origin(first) + reach < position) first++;
      found[position] = {first, end};
    }
  }
};

// `scratch` has room for each row and column of an image.
extern "C" void backward(const Windows* given, const Element* grad, const i32* places, Element* x_grad, Around* scratch,
                         int threads) {
  const Windows w = *given;
  Around *down = scratch, *across = scratch + w.down.size;
  Around::find(w.down, down), Around::find(w.across, across);
#pragma omp parallel num_threads(threads) firstprivate(w)
  {
    const Share own(w.batch * w.down.size * w.across.size);
    Cursor at(w.down.size, w.across.size, own.begin);
    for (i64 pixel = own.begin; pixel < own.end; pixel++, at.advance()) {
      const Around rows = down[at.y], columns = across[at.x];
      const i32 place = at.y * w.across.size + at.x;
      for_vectors(w.channels, [&](i64 c, int lanes) INLINE {
        vfloat sum = {};
        for (i64 i = rows.first; i < rows.end; i++)
          for (i64 j = columns.first; j < columns.end; j++) {
            const i64 window = ((at.sample * w.down.result_size + i) * w.across.result_size + j) * w.channels + c;
            sum += (vint)load((const float*)places + window, lanes) == place ? load(grad + window, lanes) : vfloat{};
          }
        store(x_grad + pixel * w.channels + c, sum, lanes);
      });
    }
  }
}
