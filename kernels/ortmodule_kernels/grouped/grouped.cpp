// One matrix product for each group of rows, shared out among threads. cpp.py fills in the plan.
#include "gemm.h"
using namespace gemm;

// out[g] = a[g] @ b[g]. A group's rows are those of its result or, if `sums_rows`, the terms of its sums.
struct Plan {
  i64 groups, rows, sums_rows, m, n, k;  // whichever of m and k counts rows is not read
  Matrix a, b, out;
  i64 step;  // in elements, between the matrices that each group has to itself: the weights, or else the results
};

struct Product {
  i64 m, n, k;
  Matrix a, b, out;

  // In multiplications. Reading a weight from memory takes as long as using it for some dozens of rows.
  i64 cost() const { return m ? (m + 32) * n * (k + 32) : 0; }

  // The part between two shares of the longer side. Shares of zero and one are its ends exactly.
  Product part(double from, double to) const {
    i64 side = n >= m ? n : m, unit = n >= m ? TILE_COLUMNS : TILE_ROWS, units = divide_up(side, unit);
    auto place = [&](double share) { return share <= 0 ? 0 : least(i64(share * units + .5) * unit, side); };
    i64 first = place(from), size = place(to) - first;
    if (n >= m) return {m, size, k, a, b.from(0, first), out.from(0, first)};
    return {size, n, k, a.from(first, 0), b, out.from(first, 0)};
  }

  void run(Workspace& space) const {
    if (m && n && k) return multiply(m, n, k, a, b, {}, out, space);
    for (i64 i = 0; i < m; i++) __builtin_memset(out.from(i, 0).data, 0, n * out.item_size);
  }
};

// The group after the last one has the rows that belong to none, and sums no terms for them.
static Product product_of(const Plan& plan, const i64* ends, i64 group) {
  bool is_rest = group == plan.groups;
  i64 start = group ? least(ends[group - 1], plan.rows) : 0;
  i64 rows = (is_rest ? plan.rows : least(ends[group], plan.rows)) - start;
  auto own = [&](Matrix m) { return m.data += group * plan.step * m.item_size, m; };
  if (plan.sums_rows)
    return {is_rest ? 0 : plan.m, plan.n, rows, plan.a.from(0, start), plan.b.from(start, 0), own(plan.out)};
  return {rows, plan.n, is_rest ? 0 : plan.k, plan.a.from(start, 0), own(plan.b), plan.out.from(start, 0)};
}

enum Outcome { DONE, NOT_ASCENDING, NO_MEMORY };

// The products lie end to end, each as long as its cost, and a task is a stretch of that line. So one large group is
// shared by many threads, and many small ones by few.
extern "C" Outcome grouped(const Plan* given, const i64* ends, int threads) {
  constexpr i64 WORK_PER_TASK = 1 << 18, TASKS_PER_THREAD = 3;
  const Plan& plan = *given;
  for (i64 group = 0; group < plan.groups; group++)
    if (ends[group] < (group ? ends[group - 1] : 0)) return NOT_ASCENDING;
  i64 total = 0;
  for (i64 group = 0; group <= plan.groups; group++) total += product_of(plan, ends, group).cost();
  i64 tasks = threads == 1 ? 1 : least(threads * TASKS_PER_THREAD, total / WORK_PER_TASK + 1);

  Outcome outcome = DONE;
#pragma omp parallel for num_threads(threads) schedule(dynamic) if (tasks > 1)
  for (i64 task = 0; task < tasks; task++) {
    Workspace* space = workspace();
    if (!space) __atomic_store_n(&outcome, NO_MEMORY, __ATOMIC_RELAXED);
    i64 length = divide_up(total, tasks), from = task * length, to = from + length, at = 0;
    for (i64 group = 0; space && group <= plan.groups && at < to; group++) {
      Product product = product_of(plan, ends, group);
      i64 cost = product.cost();
      if (cost && at + cost > from) product.part(double(from - at) / cost, double(to - at) / cost).run(*space);
      at += cost;
    }
  }
  return outcome;
}
