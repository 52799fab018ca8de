// From images in planes to channels-last ones, which ATen's copy does an element at a time. Define ELEMENT.
#define OPERAND float
#include "unrolled.h"
#include "gemm.h"
#include "images.h"
using namespace gemm;

using Element = ELEMENT;

// Each row of `width` pixels gets a `margin` of zeros on both sides.
extern "C" void interleave(const Element* planes, Element* images, i64 batch, i64 channels, i64 height, i64 width,
                           i64 margin, int threads) {
  const i64 blocks = divide_up(width, LANES), margin_bytes = margin * channels * sizeof(Element);
#pragma omp parallel num_threads(threads)
  {
    const Share own(batch * height * blocks);
    Cursor at(height, blocks, own.begin);
    for (i64 index = own.begin; index < own.end; index++, at.advance()) {
      const i64 x = at.x * LANES;
      const int count = lanes_of(width - x);
      const Element* from = planes + (at.sample * channels * height + at.y) * width + x;
      Element* to = images + ((at.sample * height + at.y) * (width + 2 * margin) + margin + x) * channels;
      if (!x) __builtin_memset(to - margin * channels, 0, margin_bytes);
      if (x + count == width) __builtin_memset(to + count * channels, 0, margin_bytes);
      for (i64 c = 0; c < channels; c += LANES) {
        const int lanes = lanes_of(channels - c);
        vfloat block[LANES];
        unrolled<LANES>([&](int i)
                            INLINE { block[i] = i < lanes ? load(from + (c + i) * height * width, count) : vfloat{}; });
        transpose(block);
        for (int i = 0; i < count; i++) store(to + i * channels + c, block[i], lanes);
      }
    }
  }
}
