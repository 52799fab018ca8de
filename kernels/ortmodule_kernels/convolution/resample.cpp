// y = down @ x @ across^T for each channel of channels-last images, where both matrices are sparse. Define ELEMENT.
#include "images.h"
using namespace simd;

using Element = ELEMENT;

// Row i has the entries from starts[i] to below starts[i + 1].
struct Matrix {
  i64 rows;
  const i64 *starts, *columns;
  const float* weights;
};

extern "C" void resample(const Matrix* vertical, const Matrix* horizontal, const Element* x, Strides strides,
                         Element* y, i64 batch, i64 channels, int threads) {
  const Matrix down = *vertical, across = *horizontal;
#pragma omp parallel num_threads(threads) firstprivate(down, across, strides)
  {
    const Share own(batch * down.rows * across.rows);
    Cursor at(down.rows, across.rows, own.begin);
    for (i64 pixel = own.begin; pixel < own.end; pixel++, at.advance()) {
      const i64 top = down.starts[at.y], bottom = down.starts[at.y + 1];
      const i64 left = across.starts[at.x], right = across.starts[at.x + 1];
      for_vectors(channels, [&](i64 c, int lanes) INLINE {
        vfloat sum = {};
        for (i64 i = top; i < bottom; i++) {
          const Element* row = x + at.sample * strides.sample + down.columns[i] * strides.row + c;
          vfloat part = {};
          for (i64 j = left; j < right; j++)
            part += across.weights[j] * load(row + across.columns[j] * strides.pixel, lanes);
          sum += down.weights[i] * part;
        }
        store(y + pixel * channels + c, sum, lanes);
      });
    }
  }
}
