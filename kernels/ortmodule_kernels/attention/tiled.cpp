// Attention on the CPU, one patch of scores at a time. cpp.py puts products.h and tiles.h in front of this file.
#include "threads.h"

struct Forward : Worker {
  using Worker::Worker;
  Word* values_across = scratch.take<Word>(tiles * TILE / PACK * e_stride);
  float* out = scratch.take<float>(TILE * e_stride);
  float top[TILE], shift[TILE], decay[TILE];
  vfloat total[TILE];

  Word* values(int first) const { return values_across + (tile_start + first) / PACK * e_stride; }

  SEPARATE void run_block() {
    wish_for_next_block(c.out, c.E);
    pack_along(queries_along, d_words, block_of(c.q, c.D));
    for (bool skip = true, again = true; again; skip = false) {
      for (int i = 0; i < TILE; i++) top[i] = -INF, shift[i] = 0, total[i] = vfloat{};
      __builtin_memset(out, 0, round_up(block_rows, PANEL_ROWS) * e_stride * sizeof(float));
      each_patch(skip, [&] { pack_across(values(0), e_stride, tile_of(c.v, c.E)); }, [&] { absorb_patch(); });
      again = false;
      for (int i = 0; i < block_rows && skip && floor > -INF; i++) again |= top[i] <= floor;
    }
    float log_sums[TILE], factors[TILE];
    for (int i = 0; i < block_rows; i += LANES) {
      vfloat sums = reduce_each([&](int lane) { return total[i + lane]; }, add), empty = splat(c.empty_row_log_sum);
      store(log_sums + i, sums == 0 ? empty : log(sums));
      store(factors + i, gain / (sums == 0 ? empty : sums));
    }
    float* stats = block_of<float>(c.stats, 2).data;
    for (int i = 0; i < block_rows; i++, stats += c.stats.row) stats[0] = shift[i], stats[1] = log_sums[i];
    unpack(block_of(c.out, c.E), out, e_stride, [&](int i) { return factors[i]; });
  }

  // One step of the online softmax.
  SEPARATE void absorb_patch() {
    float* s = scores;
    vfloat largest[TILE], *sums = total + row;
    for (int i = 0; i < round_up(rows, LANES); i++) largest[i] = splat(-INF);
    each_score([&](int i, int, int at) { largest[i] = max(largest[i], load(s + at)); });
    bool has_begun = false;
    for (int i = 0; i < rows; i += LANES) {
      vfloat before = load(top + row + i);
      vfloat now = max(reduce_each([&](int lane) { return largest[i + lane]; }, max<vfloat>), before);
      vfloat finite = now == -INF ? vfloat{} : now;
      store(top + row + i, now), store(shift + row + i, finite), store(decay + i, weight_of(before - finite));
      has_begun |= bits_of(before != -INF) != 0;
    }
    if (has_begun)
      for (int i = 0, count = rows, width = e_stride; i < count; i++) {
        const float factor = decay[i];
        sums[i] *= factor;
        for (float *p = out + (row + i) * width, *end = p + width; p < end; p += LANES) store(p, load(p) * factor);
      }
    each_score([s, sums, shifts = shift + row](int i, int, int at) {
      vfloat weights = weight_of(load(s + at) - shifts[i]);
      sums[i] += weights;
      store(s + at, weights);
    });
    if (c.dropout)
      each_score([s, key = random, bar = threshold, first = first_draw(), N = c.N](int i, int j, int at) {
        store(s + at, keep_mask(key, first + i * N + j, bar) ? load(s + at) : vfloat{});
      });
    multiply({out + row * e_stride, along(s), values(column), e_stride, rows, (int)c.E, columns, true});
  }

  void finish_head() {}
};

struct Backward : Worker {
  using Worker::Worker;
  Word* values_transposed = scratch.take<Word>(tiles * e_words * TILE);
  Word* keys_across = scratch.take<Word>(tiles * TILE / PACK * d_stride);
  float* dk = scratch.take<float>(tiles * TILE * d_stride);
  float* dv = scratch.take<float>(tiles * TILE * e_stride);
  Word* queries_across = PACK == 1 ? queries_along : scratch.take<Word>(TILE * d_stride);
  Word* grad_along = scratch.take<Word>(TILE * e_words);
  Word* grad_across = PACK == 1 ? grad_along : scratch.take<Word>(TILE * e_stride);
  float* dq = scratch.take<float>(TILE * d_stride);
  float* dscores = scratch.take<float>(TILE * TILE);
  float shift[TILE], log_sum[TILE], delta[TILE];  // delta: a row's weighted mean of the gradients of its weights

  Word* key_words(int first) const { return keys_across + (tile_start + first) / PACK * d_stride; }
  Word* values(int first) const { return values_transposed + tile_start * e_words + first; }

  SEPARATE void run_block() {
    wish_for_next_block(c.dq, c.D, c.grad, c.out);
    const Matrix<Element> q = block_of(c.q, c.D), grad = block_of(c.grad, c.E), out = block_of(c.out, c.E);
    pack_along(queries_along, d_words, q), pack_along(grad_along, e_words, grad);
    if (PACK > 1) pack_across(queries_across, d_stride, q), pack_across(grad_across, e_stride, grad);
    bool skip = true;
    vfloat products[TILE];
    const float* stats = block_of<float>(c.stats, 2).data;
    for (int i = 0; i < block_rows; i++, stats += c.stats.row) {
      shift[i] = stats[0], log_sum[i] = stats[1];
      skip &= stats[0] + stats[1] > floor;  // not NaN either
      vfloat sum = {};
      each_vector(out.width, [&](int e, int lanes) INLINE {
        sum += load(grad.row(i) + e, lanes) * load(out.row(i) + e, lanes);
      });
      products[i] = sum;
    }
    for (int i = 0; i < block_rows; i += LANES)
      store(delta + i, reduce_each([&](int lane) { return products[min(i + lane, block_rows - 1)]; }, add));
    __builtin_memset(dq, 0, round_up(block_rows, PANEL_ROWS) * d_stride * sizeof(float));
    each_patch(skip, [&] { pack_tile(); }, [&] { differentiate_patch(); });
    unpack(block_of(c.dq, c.D), dq, d_stride, Uniform{(float)c.scale});
  }

  void pack_tile() {
    pack_across(key_words(0), d_stride, tile_of(c.k, c.D));
    pack_transposed(values(0), TILE, tile_of(c.v, c.E));
    i64 padded = round_up(tile_keys(), PANEL_ROWS) * sizeof(float);
    __builtin_memset(dk + tile_start * d_stride, 0, padded * d_stride);
    __builtin_memset(dv + tile_start * e_stride, 0, padded * e_stride);
  }

  SEPARATE void differentiate_patch() {
    float *s = scores, *ds = dscores, *slopes = cap_slopes;
    const int D = c.D, E = c.E;
    multiply({ds, {grad_along + row * e_words, e_words, 1}, values(column), TILE, rows, columns, E, false, gain});
    auto weigh = [&](auto survivors_of) INLINE {
      each_score([=, shifts = shift + row, log_sums = log_sum + row, deltas = delta + row](int i, int j, int at) {
        vfloat weights = weight_of(load(s + at) - shifts[i] - log_sums[i]), survivors = survivors_of(weights, i, j);
        store(s + at, survivors);
        store(ds + at, survivors * load(ds + at) - weights * deltas[i]);
      });
    };
    if (!c.dropout) weigh([](vfloat weights, int, int) { return weights; });
    else
      weigh([key = random, bar = threshold, first = first_draw(), N = c.N](vfloat weights, int i, int j) {
        return weights * (keep_mask(key, first + i * N + j, bar) ? splat(1) : vfloat{});  // a NaN stays
      });
    hide(ds, [](int) { return vfloat{}; });
    if (c.dbias.data) {
      float* dbias = c.dbias.of_split(split).at<float>(part, h, first_query()) + first_key();
      add_rows({dbias, c.dbias.row, rows, columns}, ds, TILE);
    }
    if (c.softcap) each_score([=](int, int, int at) { store(ds + at, load(ds + at) * load(slopes + at)); });
    // The last panel of dk and dv reads a few columns past `columns`; their weights are zero or their keys padding.
    const i64 key = tile_start + column, word = row / PACK;
    multiply({dv + key * e_stride, transposed(s), grad_across + word * e_stride, e_stride, columns, E, rows, true});
    multiply({dk + key * d_stride, transposed(ds), queries_across + word * d_stride, d_stride, columns, D, rows, true});
    multiply({dq + row * d_stride, along(ds), key_words(column), d_stride, rows, D, columns, true});
  }

  SEPARATE void finish_head() {
    auto write = [&](const View& x, i64 width, const float* sums, int stride, float scale) {
      sums = packed[tile_start / TILE] ? sums + tile_start * stride : nullptr;
      if (c.splits == 1) unpack(tile_of(x, width), sums, stride, Uniform{scale});
      else unpack(tile_of<float>(x.of_split(split), width), sums, stride, Uniform{scale});
    };
    for (tile_start = 0; tile_start < keys.count; tile_start += TILE)
      write(c.dk, c.D, dk, d_stride, c.scale), write(c.dv, c.E, dv, e_stride, gain);
  }
};

// With no memory, returns how many bytes it needs.
template <class Pass>
i64 run(const Call& c, void* memory) {
  Scratch scratch = {(u64)memory};
  // Within one tile, a bias seldom hides enough to pay for looking at it twice.
  const BitMask kept(c, c.keep, scratch), bright(c, c.N > TILE ? c.bias : View{}, scratch);
  const u64 each = Pass(c, kept, bright, {0}).scratch.next;
  if (!memory) return scratch.next + c.threads * each;
  // Sequences and heads that add into the same entries of dbias stay in one task: no atomics, and a fixed order.
  const i64 head_tasks = c.heads_share_dbias() ? 1 : c.G, tasks = c.parts * head_tasks * c.splits;
#pragma omp parallel num_threads(c.threads)
  {
    kept.fill<bool>(c.keep, c.N);
    bright.fill<float>(c.bias, c.N);
    Pass pass(c, kept, bright, {scratch.next + omp_get_thread_num() * each});
#pragma omp for schedule(dynamic, ceil_div(tasks, 16 * c.threads)) nowait
    for (i64 task = 0; task < tasks; task++) {
      pass.split = task % c.splits, pass.part = task / c.splits / head_tasks;
      const i64 first_head = task / c.splits % head_tasks, end_head = first_head + c.G / head_tasks;
      const i64 first = pass.part * c.B / c.parts, end = (pass.part + 1) * c.B / c.parts;
      for (pass.b = first; pass.b < end; pass.b++)
        for (pass.g = first_head; pass.g < end_head; pass.g++) {
          if (pass.g + 1 < end_head) pass.next = {pass.b, pass.g + 1};
          else if (pass.b + 1 < end) pass.next = {pass.b + 1, first_head};
          else pass.next = end_head < c.G ? KeyHead{first, end_head} : KeyHead{end, 0};  // if the next task is ours too
          pass.each_block([&] { pass.run_block(); });
          pass.finish_head();
        }
    }
  }
  return 0;
}

extern "C" i64 forward(const Call* call, void* memory) { return run<Forward>(*call, memory); }
extern "C" i64 backward(const Call* call, void* memory) { return run<Backward>(*call, memory); }
