// A linear recurrence, or its gradient if there is a `Y`. cpp.py fills in the plan, and puts the steps in order.
#include "simd.h"
using namespace simd;

enum { A, B, START, Y, OUT, DB, OPERANDS };  // in backward, B is the gradient of Y, and OUT that of A

struct Plan {
  i64 steps, rank;
  float* data[OPERANDS];
  i64 step[OPERANDS];
  struct { i64 size, stride[OPERANDS]; } axes[];  // along the last, all strides are one
};

// One vector of each step. A task takes some side by side, so that none waits for its own last result.
struct Column {
  float* data[OPERANDS];
  int count;
  vfloat state;

  void find(const Plan& plan, i64 index) {
    i64 width = plan.axes[plan.rank - 1].size, vectors = (width + LANES - 1) / LANES, first = index % vectors * LANES;
    count = width - first < LANES ? width - first : LANES;
    for (int k = 0; k < OPERANDS; k++) data[k] = plan.data[k] + first;
    index /= vectors;
    for (i64 axis = plan.rank - 2; axis >= 0; index /= plan.axes[axis--].size)
      for (int k = 0; k < OPERANDS; k++) data[k] += index % plan.axes[axis].size * plan.axes[axis].stride[k];
    state = plan.data[START] && !plan.data[Y] ? load(data[START], count) : vfloat{};
  }
};

extern "C" void scan(const Plan* given, int threads) {
  constexpr i64 SIDE_BY_SIDE = 8, VECTORS_PER_THREAD = 1 << 12;
  const Plan& plan = *given;
  i64 total = (plan.axes[plan.rank - 1].size + LANES - 1) / LANES;
  for (i64 axis = 0; axis < plan.rank - 1; axis++) total *= plan.axes[axis].size;
#pragma omp parallel for num_threads(threads) schedule(static) if (total * plan.steps > 2 * VECTORS_PER_THREAD)
  for (i64 first = 0; first < total; first += SIDE_BY_SIDE) {
    Column columns[SIDE_BY_SIDE], *end = columns;
    for (i64 index = first; index < total && index < first + SIDE_BY_SIDE; index++) end++->find(plan, index);
    for (i64 t = 0; t < plan.steps; t++) {
      for (Column* c = columns; c < end; c++) {
        auto get = [&](int k, i64 t) INLINE { return load(c->data[k] + t * plan.step[k], c->count); };
        auto set = [&](int k, vfloat x) INLINE { store(c->data[k] + t * plan.step[k], x, c->count); };
        if (plan.data[Y]) {
          vfloat db = get(B, t) + c->state;
          set(DB, db), c->state = db * get(A, t);
          set(OUT, t + 1 < plan.steps ? db * get(Y, t + 1) : plan.data[START] ? db * get(START, 0) : vfloat{});
        } else {
          set(OUT, c->state = t || plan.data[START] ? get(A, t) * c->state + get(B, t) : get(B, t));
        }
      }
    }
  }
}
