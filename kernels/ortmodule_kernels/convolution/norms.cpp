// The statistics of batch and group normalization, and what their gradient needs. Define ELEMENT, the type of `x`.
#include "images.h"
using namespace simd;

using Element = ELEMENT;
typedef double vdouble __attribute__((vector_size(8 * LANES), aligned(8)));

constexpr i64 BLOCK = 16;  // vectors summed in float32 before their sum is added in float64

// Each of `sets` of `pixels` is normalized apart: the whole batch, or one sample. A group has `width` channels.
struct Norm {
  i64 sets, pixels, channels, width;
  double epsilon;

  i64 pitch() const { return (channels + 15) / 16 * 16; }
  double inverse_std(double variance) const { return 1 / __builtin_sqrt(variance + epsilon); }
};

// Adds the distances of `count` vectors from `origin`, and their squares. In float32 they are taken from the first of
// those vectors, so that a large mean cancels nothing and a constant channel has no variance at all.
SIMD_INLINE void add_block(const Element* x, i64 step, i64 count, int lanes, vfloat origin, vdouble& sum,
                           vdouble& squares) {
  vfloat first = load(x, lanes), linear = {}, square = {};
  for (i64 i = 0; i < count; i++, x += step) {
    __builtin_prefetch(x + BLOCK * step, 0, 2);
    vfloat near = load(x, lanes) - first;
    linear += near, square += near * near;
  }
  vdouble offset = convert<vdouble>(first) - convert<vdouble>(origin), offsets = offset * (double)count;
  sum += offsets + convert<vdouble>(linear);
  squares += offset * (offsets + 2 * convert<vdouble>(linear)) + convert<vdouble>(square);
}

// `scratch` holds two rows of `pitch` for each of the `slices` of each set.
extern "C" void statistics(const Norm* given, const Element* x, const float* weight, const float* bias, float* mean,
                           float* variance, float* scale, float* shift, double* scratch, i64 slices, int threads) {
  const Norm n = *given;
  const i64 pitch = n.pitch(), groups = n.channels / n.width;
#pragma omp parallel num_threads(threads) firstprivate(n)
  {
#pragma omp for schedule(static)
    for (i64 task = 0; task < n.sets * slices; task++) {
      const Element* image = x + task / slices * n.pixels * n.channels;
      const Share own(n.pixels, task % slices, slices);
      double* sums = scratch + 2 * task * pitch;
      __builtin_memset(sums, 0, 2 * pitch * sizeof *sums);
      for (i64 first = own.begin; first < own.end; first += BLOCK)
        for_vectors(n.channels, [&](i64 c, int lanes) INLINE {
          add_block(image + first * n.channels + c, n.channels, own.end - first < BLOCK ? own.end - first : BLOCK,
                    lanes, load(image + c, lanes), *(vdouble*)(sums + c), *(vdouble*)(sums + pitch + c));
        });
    }
    const Share own(n.sets * groups);
    Cursor at(1, groups, own.begin);
    for (i64 index = own.begin; index < own.end; index++, at.advance()) {
      const i64 first = at.x * n.width;
      const Element* origins = x + at.sample * n.pixels * n.channels;
      const double origin = load_one(origins + first), share = 1.0 / (n.pixels * n.width);
      double sum = 0, squares = 0;
      for (i64 c = first; c < first + n.width; c++) {
        const double offset = load_one(origins + c) - origin, *sums = scratch + 2 * at.sample * slices * pitch + c;
        for (i64 slice = 0; slice < slices; slice++, sums += 2 * pitch)
          sum += *sums, squares += sums[pitch] + 2 * offset * *sums;
        sum += offset * n.pixels, squares += offset * offset * n.pixels;
      }
      const double distance = sum * share, found = squares * share - distance * distance,
                   spread = found < 0 ? 0 : found;
      const double factor = n.inverse_std(spread);
      for (i64 c = first, to = index * n.width; c < first + n.width; c++, to++)
        mean[to] = origin + distance, variance[to] = spread, scale[to] = weight[c] * factor, shift[to] = bias[c];
    }
  }
}

extern "C" void coefficients(const Norm* given, const float* sums, const float* products, const float* weight,
                             const float* variance, float* offset, float* slope, float* weight_grad, float* bias_grad) {
  const Norm n = *given;
  const double share = 1.0 / (n.pixels * n.width);
  for (i64 c = 0; c < n.channels; c++) weight_grad[c] = bias_grad[c] = 0;
  for (i64 row = 0; row < n.sets * n.channels; row += n.channels)
    for (i64 first = 0; first < n.channels; first += n.width) {
      const double factor = n.inverse_std(variance[row + first]);
      double sum = 0, product = 0;
      for (i64 c = first; c < first + n.width; c++) {
        sum += (double)weight[c] * sums[row + c], product += (double)weight[c] * products[row + c];
        bias_grad[c] += sums[row + c], weight_grad[c] += products[row + c] * factor;
      }
      for (i64 c = first; c < first + n.width; c++)
        offset[row + c] = sum * factor * share, slope[row + c] = product * factor * factor * factor * share;
    }
}
