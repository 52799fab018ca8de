// The operations of reference.py. Each handles one chunk of one row; `run` deals the chunks of all rows to the threads.
// The caller defines OPERATION, the TYPES of its columns, and CHUNK.
#include "simd.h"

using namespace simd;

namespace {

struct Chunk {
  const i64* addresses;  // of the row's first tensor; the next tensor's is `rows` further on
  i64 rows, start, size;
  bool exceeds_cache;  // all rows together

  template <class T>
  T* whole(int column) const { return (T*)addresses[column * rows]; }
  template <class T>
  T* part(int column) const { return whole<T>(column) + start; }

  template <class Body>
  __attribute__((flatten)) void for_vectors(Body body) const {
    i64 i = 0, end = size;
    for (; i + LANES <= end; i += LANES) body(i, LANES);
    if (i < end) body(i, end - i);
  }
};

// Keeps the compiler from fusing a product into the sum that follows, which would round once where torch rounds twice.
SIMD_INLINE vfloat unfused(vfloat x) { asm("" : "+m"(x)); return x; }

// An ordinary store first reads the cache line that it overwrites. These go straight to memory.
template <class Produce>
SIMD_INLINE bool stream(const Chunk& chunk, float* target, Produce produce) {
#if SIMD_AVX512 || SIMD_AVX2
  if ((u64)target % sizeof(vfloat) || chunk.size % LANES) return false;
  for (i64 i = 0; i < chunk.size; i += LANES)
    asm("vmovntps %1, %0" : "=m"(*(vfloat*)(target + i)) : "v"(produce(i, LANES)));
  asm volatile("sfence" ::: "memory");
  return true;
#else
  return false;
#endif
}

SIMD_INLINE vfloat rounded_like(const float*, vfloat x) { return x; }
SIMD_INLINE vfloat rounded_like(const bf16*, vfloat x) { return round_to_bf16(x); }
SIMD_INLINE vfloat rounded_like(const f16*, vfloat x) { return round_to_f16(x); }

template <class Copy>
SIMD_INLINE vfloat adopted(vfloat master, const Copy* copy, int count) {
  vfloat theirs = load(copy, count);
  return rounded_like(copy, master) == theirs ? master : theirs;
}

template <class Source, class Target>
double scale(Chunk chunk, const double* scalars) {
  const float factor = scalars[0];
  const bool add = scalars[1];
  Source* source = chunk.part<Source>(0);
  Target* target = chunk.part<Target>(1);
  vint finite = vint{} - 1;
  auto result = [&](i64 i, int count) {
    vfloat x = load(source + i, count);
    finite &= abs(x) < INF;
    return add ? load(target + i, count) + unfused(x * factor) : x * factor;
  };
  const bool streams = chunk.exceeds_cache && !add && sizeof(Target) == 4 && (void*)source != target;
  if (!(streams && stream(chunk, (float*)target, result)))
    chunk.for_vectors([&](i64 i, int count) { store(target + i, result(i, count), count); });
  return reduce_sum(to_float(finite + 1));
}

template <class T>
double sum_of_squares(Chunk chunk, const double* scalars) {
  const float factor = scalars[0];
  T* source = chunk.part<T>(0);
  vfloat sums[4] = {};  // in turn, so that an addition does not wait for the last one
  chunk.for_vectors([&](i64 i, int count) {
    vfloat x = load(source + i, count) * factor, sum = sums[0] + x * x;
    sums[0] = sums[1], sums[1] = sums[2], sums[2] = sums[3], sums[3] = sum;
  });
  return reduce_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

template <class Master, class Copy>
double adopt(Chunk chunk, const double*) {
  Master* master = chunk.part<Master>(0);
  Copy* copy = chunk.part<Copy>(1);
  chunk.for_vectors([&](i64 i, int count) {
    store(master + i, adopted(load(master + i, count), copy + i, count), count);
  });
  return 0;
}

struct AdamScalars {
  double factor, skip, lr, rate1, rate2, log_beta1, log_beta2, eps, early_eps, l2, decay_before, decay_after;
};

template <class Parameter, class Gradient, class Average, class Square, class Step, class... Copy>
double adam(Chunk chunk, const double* scalars) {
  const AdamScalars& s = *(const AdamScalars*)scalars;
  if (s.skip) return 0;
  const double step = load_one(chunk.whole<Step>(4));
  const double correction1 = -__builtin_expm1(step * s.log_beta1);
  const double root_correction2 = __builtin_sqrt(-__builtin_expm1(step * s.log_beta2));
  const float step_size = s.lr * root_correction2 / correction1, eps = s.early_eps + s.eps * root_correction2;
  const float factor = s.factor, rate1 = s.rate1, rate2 = s.rate2, l2 = s.l2;
  const float decay_before = s.decay_before, decay_after = s.decay_after;

  auto update = [=](Parameter* parameter, Gradient* gradient, Average* exp_avg, Square* exp_avg_sq, Copy*... copy) {
    chunk.for_vectors([=](i64 i, int count) {
      vfloat p = load(parameter + i, count), g = load(gradient + i, count) * factor;
      vfloat m = load(exp_avg + i, count), v = load(exp_avg_sq + i, count);
      ((p = adopted(p, copy + i, count)), ...);
      if (l2) g += l2 * p;
      m += rate1 * (g - m);
      v = (1 - rate2) * v + rate2 * g * g;
      p = (p * decay_before - step_size * m / (sqrt(v) + eps)) * decay_after;
      store(parameter + i, p, count);
      store(exp_avg + i, m, count);
      store(exp_avg_sq + i, v, count);
      (store(copy + i, p, count), ...);
    });
  };
  update(chunk.part<Parameter>(0), chunk.part<Gradient>(1), chunk.part<Average>(2), chunk.part<Square>(3),
         chunk.part<Copy>(5)...);
  return 0;
}

}  // namespace

// `table` is batch.py's chunk table. The chunks' results are summed in order, whichever thread gave them.
extern "C" double run(const i64* table, i64 rows, const double* scalars, int threads) {
  const i64 *ends = table, *sizes = table + rows, chunks = ends[rows - 1];
  i64 elements = 0, row = 0;
  for (i64 r = 0; r < rows; r++) elements += sizes[r];
  double* results = new double[chunks];
#pragma omp parallel for schedule(monotonic : dynamic) firstprivate(row) num_threads(threads) if (elements > 8 * CHUNK)
  for (i64 index = 0; index < chunks; index++) {
    while (ends[row] <= index) row++;
    i64 start = (index - (row ? ends[row - 1] : 0)) * CHUNK, left = sizes[row] - start;
    Chunk chunk = {table + 2 * rows + row, rows, start, left < CHUNK ? left : CHUNK, elements > (8 << 20)};
    results[index] = OPERATION<TYPES>(chunk, scalars);
  }
  double total = 0;
  for (i64 index = 0; index < chunks; index++) total += results[index];
  delete[] results;
  return total;
}
