// Work along the edges of a graph. A row is `heads` runs of `width` floats, and a null index means the edge's own row.
#include "simd.h"
#include "threads.h"
using namespace simd;

constexpr i64 ELEMENTS_PER_THREAD = 1 << 16;

// Calls `work(width)`, with a constant for the widths at which a loop of unknown length would cost more than its body.
template <class Work>
SIMD_INLINE void with_width(i64 width, Work work) {
  switch (width) {
    case 1: return work(1);
    case 4: return work(4);
    case 8: return work(8);
    case 16: return work(16);
    default: return work(width);
  }
}

static bool is_inside(const i64* index, i64 edges, i64 rows) {
  u64 outside = 0;
  for (i64 e = 0; index && e < edges; e++) outside |= (u64)index[e] >= (u64)rows;
  return !outside;
}

template <bool ADDS>
SIMD_INLINE void send(float* __restrict to, const float* __restrict from, const float* weight, i64 heads, i64 width) {
  for (i64 h = 0; h < heads; h++, to += width, from += width) {
    float scale = weight ? weight[h] : 1;
    for (i64 j = 0; j < width; j++) to[j] = ADDS ? to[j] + scale * from[j] : scale * from[j];
  }
}

// out[target[e]] += weight[e] * x[source[e]], from zeros. False, and nothing done, if an index names no row.
extern "C" bool propagate(const float* x, i64 x_rows, const i64* source, const float* weight, const i64* target,
                          float* out, i64 out_rows, i64 edges, i64 heads, i64 width, int threads) {
  if (!is_inside(source, edges, x_rows) || !is_inside(target, edges, out_rows)) return false;
  i64 row = heads * width;
#pragma omp parallel num_threads(threads) if ((edges + out_rows) * row > 2 * ELEMENTS_PER_THREAD)
  {
    // Each thread owns some rows of the result, so a row is summed in the order of its edges, whatever the team.
    i64 team = omp_get_num_threads(), own = omp_get_thread_num();
    i64 first = out_rows * own / team, last = out_rows * (own + 1) / team;
    with_width(width, [&](i64 width) INLINE {
      auto from = [&](i64 e) INLINE { return x + (source ? source[e] : e) * row; };
      auto weights = [&](i64 e) INLINE { return weight ? weight + e * heads : nullptr; };
      if (!target) {
        for (i64 e = first; e < last; e++) send<false>(out + e * row, from(e), weights(e), heads, width);
        return;
      }
      __builtin_memset(out + first * row, 0, (last - first) * row * sizeof(float));
      constexpr i64 BLOCK = 256;
      for (i64 start = 0; start < edges; start += BLOCK) {
        i64 mine[BLOCK], count = 0;  // listed without a branch, which would be a coin toss
        for (i64 e = start; e < edges && e < start + BLOCK; e++) {
          mine[count] = e;
          count += (u64)(target[e] - first) < (u64)(last - first);
        }
        for (i64 i = 0; i < count; i++)
          send<true>(out + target[mine[i]] * row, from(mine[i]), weights(mine[i]), heads, width);
      }
    });
  }
  return true;
}

// out[e, h] = the dot product of head h of a[a_index[e]] and of b[b_index[e]]. False if an index names no row.
extern "C" bool edge_dots(const float* a, i64 a_rows, const i64* a_index, const float* b, i64 b_rows,
                          const i64* b_index, float* out, i64 edges, i64 heads, i64 width, int threads) {
  if (!is_inside(a_index, edges, a_rows) || !is_inside(b_index, edges, b_rows)) return false;
  i64 row = heads * width;
#pragma omp parallel num_threads(threads) if (edges * row > 2 * ELEMENTS_PER_THREAD)
  {
    i64 team = omp_get_num_threads(), own = omp_get_thread_num();
    with_width(width, [&](i64 width) INLINE {
      for (i64 e = edges * own / team; e < edges * (own + 1) / team; e++) {
        const float *__restrict p = a + a_index[e] * row, *__restrict q = b + b_index[e] * row;
        float* __restrict sums = out + e * heads;
        for (i64 h = 0; h < heads; h++, p += width, q += width) {
          if (width == 1) {
            sums[h] = *p * *q;
            continue;
          }
          vfloat sum = {};
          i64 j = 0;
          for (; j + LANES <= width; j += LANES) sum += load(p + j) * load(q + j);
          if (j < width) sum += load(p + j, width - j) * load(q + j, width - j);
          sums[h] = reduce_sum(sum);
        }
      }
    });
  }
  return true;
}
