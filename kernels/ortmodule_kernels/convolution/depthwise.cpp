// Convolutions of channels-last images with one filter for each channel. Filters are float32, laid out [tap, channel].
// Define ELEMENT, the type of the images.
#include "images.h"
using namespace simd;

using Element = ELEMENT;

constexpr int MOST_TAPS = 32;  // along one axis

// The pairs of a source position and a tap that contribute to one position along an axis, as offsets into memory.
struct Terms {
  int count = 0;
  i64 source[MOST_TAPS], tap[MOST_TAPS];

  Terms(const Axis& axis, i64 position, bool backward, i64 source_stride, i64 tap_stride) {
    for (i64 t = 0; t < axis.taps; t++) {
      i64 from = axis.origin(position) + t * axis.dilation;
      bool exists = axis.holds(from);
      if (backward) {
        i64 origin = position + axis.padding - t * axis.dilation;
        from = axis.stride == 1 ? origin : origin / axis.stride;
        exists = origin >= 0 && from * axis.stride == origin && from < axis.result_size;
      }
      if (exists) source[count] = from * source_stride, tap[count++] = t * tap_stride;
    }
  }
};

// Forward, from the image to the result; `backward`, from the result's gradient to the image's.
extern "C" void convolve(const Windows* given, bool backward, const Element* from, const float* filters,
                         const float* bias, Element* to, int threads) {
  const Windows w = *given;
  const i64 height = backward ? w.down.size : w.down.result_size;
  const i64 width = backward ? w.across.size : w.across.result_size;
  const i64 from_row = (backward ? w.across.result_size : w.across.size) * w.channels;
  const i64 from_image = (backward ? w.down.result_size : w.down.size) * from_row;
#pragma omp parallel for num_threads(threads) schedule(static) firstprivate(w)
  for (i64 row = 0; row < w.batch * height; row++) {
    const Terms down(w.down, row % height, backward, from_row, w.across.taps * w.channels);
    const Element* image = from + row / height * from_image;
    for (i64 x = 0; x < width; x++) {
      const Terms across(w.across, x, backward, w.channels, w.channels);
      Element* pixel = to + (row * width + x) * w.channels;
      for_vectors(w.channels, [&](i64 c, int lanes) INLINE {
        vfloat sum = bias ? load(bias + c, lanes) : vfloat{};
        for (int i = 0; i < down.count; i++) {
          const Element* values = image + down.source[i] + c;
          const float* weights = filters + down.tap[i] + c;
          vfloat part = {};  // its own chain of additions, which overlaps the next row's
          for (int j = 0; j < across.count; j++)
            part += load(values + across.source[j], lanes) * load(weights + across.tap[j], lanes);
          sum += part;
        }
        store(pixel + c, sum, lanes);
      });
    }
  }
}

// Adds to `sums`, which holds a set of filters for each thread.
extern "C" void correlate(const Windows* given, const Element* images, const Element* grad, float* sums, int threads) {
  const Windows w = *given;
  const i64 tap_row = w.across.taps * w.channels, step = w.across.stride * w.channels;
#pragma omp parallel for num_threads(threads) schedule(static) firstprivate(w)
  for (i64 row = 0; row < w.batch * w.down.result_size; row++) {
    const Terms down(w.down, row % w.down.result_size, false, w.across.size * w.channels, tap_row);
    const Element* image = images + row / w.down.result_size * w.image_size();
    const Element* g = grad + row * w.across.result_size * w.channels;
    float* own = sums + omp_get_thread_num() * w.down.taps * tap_row;
    for (i64 tap = 0; tap < w.across.taps; tap++) {
      i64 first = 0, end = w.across.result_size, left = w.across.origin(0) + tap * w.across.dilation;
      while (first < end && left + first * w.across.stride < 0) first++;
      while (first < end && left + (end - 1) * w.across.stride >= w.across.size) end--;
      for (int i = 0; i < down.count; i++)
        for_vectors(w.channels, [&](i64 c, int lanes) INLINE {
          i64 origin = down.source[i] + left * w.channels + c;
          vfloat sum = {};
          for (i64 x = first; x < end; x++)
            sum += load(image + (origin + x * step), lanes) * load(g + x * w.channels + c, lanes);
          float* total = own + down.tap[i] + tap * w.channels + c;
          store(total, load(total, lanes) + sum, lanes);
        });
    }
  }
}
