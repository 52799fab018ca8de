// Batch normalization of a [rows, channels] matrix, with a residual and a ReLU. Each direction reads its tensors twice:
// once for two sums over the rows, once for the result. Define ELEMENT, the type of the matrices.
#include "images.h"
using namespace simd;

using Element = ELEMENT;
typedef double vdouble __attribute__((vector_size(8 * LANES), aligned(8)));

constexpr i64 BLOCK = 16;  // rows summed in float32 before their sum is added in float64

#define WIDE(x) convert<vdouble>(x)

struct Problem {
  i64 rows, channels;
  const Element* x;
  const float* weight;
  float *mean, *variance;
  double* scratch;  // for each thread, 2 * (channels + 64) numbers
  i64 training, relu, threads;

  i64 padded() const { return (channels + LANES - 1) / LANES * LANES; }
  double* sums(int thread) const { return scratch + thread * 2 * (channels + 64); }

  // body(first row, end row, channel, lanes, first sum, second sum) for each block. The totals end up in sums(0).
  template <class Body>
  void sum_rows(Body body) const {
    int team = 1;
#pragma omp parallel num_threads(threads) firstprivate(body)  // a copy that no store can alias
    {
      if (!omp_get_thread_num()) team = omp_get_num_threads();
      double* own = sums(omp_get_thread_num());
      for (i64 c = 0; c < 2 * padded(); c++) own[c] = 0;
#pragma omp for schedule(static) nowait
      for (i64 first = 0; first < rows; first += BLOCK)
        for_vectors(channels, [&](i64 c, int lanes) INLINE {
          i64 end = first + BLOCK < rows ? first + BLOCK : rows;
          body(first, end, c, lanes, *(vdouble*)(own + c), *(vdouble*)(own + padded() + c));
        });
    }
    for (int thread = 1; thread < team; thread++)
      for (i64 c = 0; c < 2 * padded(); c++) scratch[c] += sums(thread)[c];
  }

  // body(element, channel, lanes) for each vector. Last rows first: those are still in the cache from the sums.
  template <class Body>
  void for_elements(Body body) const {
    constexpr i64 RUN = 256;
#pragma omp parallel num_threads(threads) firstprivate(body)
    {
      i64 begin = rows * omp_get_thread_num() / omp_get_num_threads();
      for (i64 end = rows * (omp_get_thread_num() + 1) / omp_get_num_threads(); end > begin; end -= RUN)
        for (i64 row = end - RUN > begin ? end - RUN : begin; row < end; row++)
          for_vectors(channels, [&](i64 c, int lanes) INLINE { body(row * channels + c, c, lanes); });
    }
  }
};

// y = relu((x - mean) / sqrt(variance + epsilon) * weight + bias + residual). Training computes mean and variance.
extern "C" void forward(const Problem* given, double epsilon, const float* bias, const Element* residual, Element* y) {
  const Problem p = *given;
  if (p.training) {
    p.sum_rows([=](i64 first, i64 end, i64 c, int lanes, vdouble& sum, vdouble& squares) {
      vfloat shift = load(p.x + first * p.channels + c, lanes), linear = {}, square = {};  // a large mean cancels
      for (i64 row = first; row < end; row++) {
        __builtin_prefetch(p.x + (row + BLOCK) * p.channels + c, 0, 2);
        vfloat near = load(p.x + row * p.channels + c, lanes) - shift;
        linear += near, square += near * near;
      }
      // The totals are of distances from the first row, so that a constant channel has no variance at all.
      vdouble offset = WIDE(shift) - WIDE(load(p.x + c, lanes)), shifts = offset * (double)(end - first);
      sum += shifts + WIDE(linear);
      squares += offset * (shifts + 2 * WIDE(linear)) + WIDE(square);
    });
    for (i64 c = 0; c < p.channels; c++) {
      double mean = p.scratch[c] / p.rows, variance = p.scratch[p.padded() + c] / p.rows - mean * mean;
      p.mean[c] = load_one(p.x + c) + mean, p.variance[c] = variance < 0 ? 0 : variance;
    }
  }
  float* scale = (float*)p.scratch;
  for (i64 c = 0; c < p.channels; c++) scale[c] = p.weight[c] / __builtin_sqrt(p.variance[c] + epsilon);
  p.for_elements([=](i64 at, i64 c, int lanes) {
    vfloat value = (load(p.x + at, lanes) - load(p.mean + c, lanes)) * load(scale + c, lanes) + load(bias + c, lanes);
    if (residual) value += load(residual + at, lanes);
    store(y + at, p.relu ? (value < 0.f ? vfloat{} : value) : value, lanes);
  });
}

// `y` is read only for the ReLU, and `residual_grad` may be null.
extern "C" void backward(const Problem* given, double epsilon, const Element* grad, const Element* y, Element* x_grad,
                         float* weight_grad, float* bias_grad, Element* residual_grad) {
  const Problem p = *given;
  auto before_relu = [=](i64 at, int lanes) {
    return p.relu ? (load(y + at, lanes) <= 0.f ? vfloat{} : load(grad + at, lanes)) : load(grad + at, lanes);
  };
  p.sum_rows([=](i64 first, i64 end, i64 c, int lanes, vdouble& sum, vdouble& products) {
    const Element* read[] = {p.x, grad, p.relu ? y : grad};
    vfloat mean = load(p.mean + c, lanes), linear = {}, product = {};
    for (i64 at = first * p.channels + c; at < end * p.channels; at += p.channels) {
      for (auto* matrix : read) __builtin_prefetch(matrix + at + BLOCK * p.channels, 0, 2);
      vfloat g = before_relu(at, lanes);
      linear += g, product += g * (load(p.x + at, lanes) - mean);
    }
    sum += WIDE(linear), products += WIDE(product);
  });
  for (i64 c = 0; c < p.channels; c++) {
    bias_grad[c] = p.scratch[c];
    weight_grad[c] = p.scratch[p.padded() + c] / __builtin_sqrt(p.variance[c] + epsilon);
  }
  float *scale = (float*)p.scratch, *offset = scale + p.padded(), *slope = offset + p.padded();
  for (i64 c = 0; c < p.channels; c++) {
    double inverse_std = 1 / __builtin_sqrt(p.variance[c] + epsilon);
    scale[c] = p.weight[c] * inverse_std;
    offset[c] = (double)bias_grad[c] / p.rows, slope[c] = weight_grad[c] * inverse_std / p.rows;
  }
  p.for_elements([=](i64 at, i64 c, int lanes) {
    vfloat g = before_relu(at, lanes);
    if (residual_grad) store(residual_grad + at, g, lanes);
    if (p.training)
      g -= load(offset + c, lanes) + (load(p.x + at, lanes) - load(p.mean + c, lanes)) * load(slope + c, lanes);
    store(x_grad + at, g * load(scale + c, lanes), lanes);
  });
}
