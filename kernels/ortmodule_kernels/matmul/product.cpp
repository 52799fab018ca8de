// A batch of matrix products, shared out among threads. native.py fills in the plan.
#include "gemm.h"
using namespace gemm;

constexpr int BATCH_AXES = 3;

struct Layout {
  i64 batch_strides[BATCH_AXES], row_stride, column_stride, item_size;
};

struct Plan {
  i64 batch[BATCH_AXES], m, n, k;
  Layout a, b, addend, out;

  Lines matrix(const Layout& layout, char* data, i64 index, const i64* chosen) const {
    if (!data) return {};
    for (int axis = BATCH_AXES - 1; index; index /= batch[axis--])
      data += index % batch[axis] * layout.batch_strides[axis] * layout.item_size;
    return {{data, layout.row_stride, layout.column_stride, layout.item_size}, chosen};
  }
};

// Each part of the result belongs to one thread, so no thread waits for another and the sums have one order.
struct Grid {
  i64 rows, columns;

  // Packing an element costs about as much as this many multiplications of it; streaming one, far less.
  static constexpr i64 PACKING = 32, STREAMING = 8;
  static constexpr i64 SHARING = 4096;  // a row that two threads write: each prefetches into the other's half

  Grid(const Plan& plan, i64 parts) {
    i64 best = -1, row_cost = plan.a.column_stride == 1 ? STREAMING : PACKING;
    for (i64 down = 1; down <= parts; down++) {
      i64 height = divide_up(divide_up(plan.m, down), TILE_ROWS) * TILE_ROWS;
      i64 width = divide_up(divide_up(plan.n, parts / down), LANES) * LANES;
      i64 cost = height * width + height * row_cost + width * PACKING * divide_up(height, BLOCK_ROWS);
      if (width < plan.n) cost += height * SHARING / plan.k;
      if (best < 0 || cost < best) best = cost, rows = height, columns = width;
    }
  }
};

// Returns whether there was memory enough. With `chosen`, only `count` of a's lines take part: its rows, and then
// those of the result too, or else its columns, and the rows of b.
extern "C" bool product(const Plan* given, char* a, char* b, char* addend, char* out, const i64* chosen, i64 count,
                        int threads) {
  constexpr double WORK_PER_THREAD = 1 << 17;  // multiplications that outweigh waking a thread
  Plan plan = *given;
  const i64 *rows = plan.a.column_stride == 1 ? chosen : nullptr, *depths = rows ? nullptr : chosen;
  if (chosen) (rows ? plan.m : plan.k) = count;
  i64 batch = 1;
  for (i64 size : plan.batch) batch *= size;
  double useful = (double)batch * plan.m * plan.n * plan.k / WORK_PER_THREAD;
  const i64 workers = useful < 1 ? 1 : useful < threads ? useful : threads;

  i64 parts = 1;  // of each product: the fewest that leave the workers evenly loaded
  while (divide_up(batch * parts, workers) * workers * 8 > batch * parts * 9) parts++;
  Grid grid(plan, parts);
  i64 across = divide_up(plan.n, grid.columns);
  parts = across * divide_up(plan.m, grid.rows);

  bool succeeded = true;
  auto run = [&](i64 task) {
    Workspace* space = workspace();
    if (!space) return __atomic_store_n(&succeeded, false, __ATOMIC_RELAXED);
    i64 index = task / parts, i = task % parts / across * grid.rows, j = task % across * grid.columns;
    multiply(least(plan.m - i, grid.rows), least(plan.n - j, grid.columns), plan.k,
             plan.matrix(plan.a, a, index, chosen).from(i, 0), plan.matrix(plan.b, b, index, depths).from(0, j),
             plan.matrix(plan.addend, addend, index, rows).from(i, j),
             plan.matrix(plan.out, out, index, rows).from(i, j), *space);
  };
  if (workers == 1) {
    for (i64 task = 0; task < batch * parts; task++) run(task);
  } else {
#pragma omp parallel for num_threads(threads) schedule(static)
    for (i64 task = 0; task < batch * parts; task++) run(task);
  }
  return succeeded;
}
