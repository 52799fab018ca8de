// Attention on the CPU, one tile of scores at a time. cpp.py puts products.h in front of this file.
//
// A thread takes one key head, packs its tiles of keys and values as they are first needed, and passes the blocks of
// queries that read this head over them. Each step of the formula is a short pass over a tile, made only if the call
// needs it. One bit for each score says what the masks leave of a tile; the rest is not computed.
extern "C" int omp_get_thread_num();

constexpr int TILE = 64;  // keys in a tile, and queries in a block
constexpr float FAINT_BIAS = -1e30f;

// The rows of a sequence that are stored: from which row of its tensors on, which positions they are, and how many.
struct Span { i64 offset, first, count; };

struct View {
  void* data;
  i64 split, batch, head, row;  // strides, 0 where broadcast

  template <class T> T* at(i64 b, i64 h, i64 i) const { return (T*)data + b * batch + h * head + i * row; }
  template <class T = Element> Matrix<T> rows(i64 b, i64 h, i64 i, int count, i64 width) const {
    return {at<T>(b, h, i), row, count, (int)width};
  }
  View of_split(i64 index) const { return {(float*)data + index * split, 0, batch, head, row}; }
};

// cpp.py writes this, field by field.
struct Call {
  View q, k, v, bias, keep, out, stats, grad, dq, dk, dv, dbias;
  const Span *queries, *keys;  // null where the tensors are padded
  i64 B, H, G, M, N, D, E, behind, ahead;
  i64 splits;  // tasks that share a key head; past one, each has its own float dk and dv
  i64 threads;
  u64 seed;
  double scale, softcap, fill, empty_row_log_sum, dropout;

  Span queries_of(i64 b) const { return queries ? queries[b] : Span{0, 0, M}; }
  Span keys_of(i64 b) const { return keys ? keys[b] : Span{0, 0, N}; }
};

// Hands out scratch memory; over a null base it only measures.
struct Scratch {
  u64 next;

  template <class T>
  T* take(i64 count) {
    T* taken = (T*)next;
    next += round_up(count * sizeof(T), 64);
    return taken;
  }
};

SIMD_INLINE u64 low_bits(i64 count) { return count >= 64 ? ~0ull : count <= 0 ? 0 : (1ull << count) - 1; }
SIMD_INLINE vint lanes_of(u64 bits) { return ((int)bits & (vint{} + 1) << iota()) != 0; }

SIMD_INLINE u64 bits_of(vint lanes) {
#if SIMD_AVX512
  u16 bits;
  asm("vptestmd %1, %1, %0" : "=k"(bits) : "v"(lanes));
  return bits;
#else
  return (u64)reduce_sum(to_float(lanes & (vint{} + 1) << iota()));
#endif
}

// A mask with one bit for each entry and one word for each 64. Made once, for all heads that share it.
struct BitMask {
  View words = {};
  i64 batches, heads, rows, tiles;

  BitMask(const Call& c, const View& mask, Scratch& scratch)
      : batches(mask.batch ? c.B : 1), heads(mask.head ? c.H : 1), rows(mask.row ? c.M : 1),
        tiles(ceil_div(c.N, TILE)) {
    if (!mask.data) return;
    words = {scratch.take<u64>(batches * heads * rows * tiles), 0, mask.batch ? heads * rows * tiles : 0,
             mask.head ? rows * tiles : 0, mask.row ? tiles : 0};
  }

  template <class T, class Test>
  void fill(const View& mask, i64 keys, Test test) const {
    if (!mask.data) return;
#pragma omp for
    for (i64 row = 0; row < batches * heads * rows; row++) {
      const T* entries = mask.at<T>(row / rows / heads, row / rows % heads, row % rows);
      for (i64 first = 0; first < keys; first += TILE) {
        u64 word = 0;
        for (i64 j = first; j < min(first + TILE, keys); j += LANES)
          word |= bits_of(test(j + LANES <= keys ? load(entries + j) : load(entries + j, keys - j))) << (j - first);
        ((u64*)words.data)[row * tiles + first / TILE] = word;
      }
    }
  }

  // The bits of the 64 keys from j on.
  u64 at(i64 b, i64 h, i64 i, u64 j) const {
    if (!words.data) return ~0ull;
    const u64 *word = words.at<u64>(b, h, i) + j / 64, shift = j % 64;
    return shift && j / 64 + 1 < tiles ? word[0] >> shift | word[1] << (64 - shift) : word[0] >> shift;
  }
};

// What forward and backward share: a position in the problem, and the scores there.
struct Worker {
  const Call c;
  const BitMask kept, bright;  // bright: the bias is not faint
  const i64 tiles = ceil_div(c.N, TILE);
  const int d_stride = round_up(c.D, LANES), e_stride = round_up(c.E, LANES);
  const int d_words = round_up(ceil_div(c.D, PACK), LANES), e_words = round_up(ceil_div(c.E, PACK), LANES);
  const RandomKey random = random_key(c.seed);
  const i32 threshold = drop_threshold(c.dropout);
  const float gain = c.dropout < 1 ? 1 / (1 - c.dropout) : 0;
  // Hidden keys and faint biases weigh exactly nothing in a row that has a score above this. Other rows skip nothing.
  const float floor = max(c.keep.data || c.behind < c.M || c.ahead < c.N ? (float)c.fill + 128 : -INF,
                          c.bias.data ? FAINT_BIAS / 1e10f : -INF);
  Scratch scratch;
  bool* packed = scratch.take<bool>(tiles);
  Word* keys_transposed = scratch.take<Word>(tiles * d_words * TILE);
  Word* queries_along = scratch.take<Word>(TILE * d_words);
  Word* tile_words = scratch.take<Word>(TILE * TILE);
  float* scores = scratch.take<float>(TILE * TILE);
  float* cap_slopes = scratch.take<float>(TILE * TILE);

  Span queries, keys;
  i64 b, g, h, tile, first_row, first_key;  // rows and keys count from the start of their spans
  int rows, columns;
  u64 seen[TILE];
  bool sees_all;
  Wishes wishes;

  Worker(const Call& c, const BitMask& kept, const BitMask& bright, Scratch scratch)
      : c(c), kept(kept), bright(bright), scratch(scratch) {}

  Matrix<Element> block_of(const View& x, i64 width) const { return x.rows(b, h, stored_row(), rows, width); }
  int keys_in_tile() const { return min<i64>(TILE, keys.count - first_key); }
  template <class T = Element> Matrix<T> tile_of(const View& x, i64 width) const {
    return x.rows<T>(b, g, keys.offset + first_key, keys_in_tile(), width);
  }
  i64 stored_row() const { return queries.offset + first_row; }
  i64 query_position() const { return queries.first + first_row; }
  i64 key_position() const { return keys.first + first_key; }
  void go_to(i64 next) { tile = next, first_key = next * TILE; }

  void multiply(const Product& product) { ::multiply(product, wishes); }

  // Asks for what this block will write and what the next will read. The next key head is a guess.
  template <class... Views>
  void look_ahead(i64 split, const View& result, i64 result_width, const Views&... like_out) {
    i64 next_b = b, next_h = h, next_row = first_row + c.splits * TILE;
    if (next_row >= queries.count) next_row = split * TILE, next_h++;
    if (next_h == c.H) next_h = 0, next_b++;
    wishes.clear();
    wishes.add(block_of(result, result_width));
    if (next_b == c.B) return;
    const Span next_queries = c.queries_of(next_b), next_keys = c.keys_of(next_b);
    int count = max<i64>(min<i64>(TILE, next_queries.count - next_row), 0);
    wishes.add(c.q.rows(next_b, next_h, next_queries.offset + next_row, count, c.D));
    (wishes.add(like_out.rows(next_b, next_h, next_queries.offset + next_row, count, c.E)), ...);
    if (i64 next_g = next_h / (c.H / c.G); next_b != b || next_g != g) {
      auto start_of = [&](const View& x, i64 b, i64 g, Span span, i64 width) {
        wishes.add(x.rows(b, g, span.offset, min<i64>(span.count, 4 * TILE), width));
      };
      if (c.dk.data && c.splits == 1) start_of(c.dk, b, g, keys, c.D), start_of(c.dv, b, g, keys, c.E);
      start_of(c.k, next_b, next_g, next_keys, c.D), start_of(c.v, next_b, next_g, next_keys, c.E);
    }
  }

  template <class Step>
  __attribute__((always_inline)) void each_vector(Step step) const {
    for (int i = 0, count = rows, width = columns; i < count; i++)
      for (int j = 0; j < width; j += LANES) step(i, j, i * TILE + j);
  }

  // Calls `visit` at each tile where the block has something to compute, with `scores` filled.
  template <class Pack, class Visit>
  void each_tile(bool skip, Pack pack, Visit visit) {
    const i64 diagonal = query_position() - keys.first, begin = skip ? max<i64>(diagonal - c.behind, 0) : 0;
    const i64 end = skip ? min(diagonal + rows + c.ahead, keys.count) : keys.count;
    for (go_to(begin / TILE); first_key < end; go_to(tile + 1)) {
      if (!look(skip)) continue;
      if (!packed[tile]) {
        pack_transposed(keys_transposed + first_key * d_words, TILE, tile_of(c.k, c.D));
        pack();
        packed[tile] = true;
      }
      score();
      visit();
    }
  }

  SEPARATE bool look(bool skip) {
    u64 real = low_bits(keys_in_tile()), any = 0, all = ~0ull;
    for (int i = 0; i < rows; i++) {
      i64 row = query_position() + i, key = key_position(), diagonal = row - key;
      seen[i] = real & kept.at(b, h, row, key) & low_bits(diagonal + c.ahead + 1) & ~low_bits(diagonal - c.behind);
      any |= seen[i] & bright.at(b, h, row, key);
      all &= seen[i];
    }
    if (!skip) any = real;
    if (!any) return false;
    columns = 64 - __builtin_clzll(any);
    sees_all = !(~all & low_bits(round_up(columns, LANES)));
    return true;
  }

  SEPARATE void score() {
    float *s = scores, *slopes = cap_slopes, cap = c.softcap, fill = c.fill;
    multiply({s, {queries_along, d_words, 1}, keys_transposed + first_key * d_words, TILE, rows, columns, (int)c.D,
              false, (float)c.scale});
    if (cap)
      each_vector([&](int, int, int at) {
        vfloat squashed = tanh(load(s + at) * (1 / cap));
        store(s + at, squashed * cap);
        store(slopes + at, 1.f - squashed * squashed);
      });
    int real = keys_in_tile();
    if (c.bias.data) {
      Matrix<float> bias = {c.bias.at<float>(b, h, query_position()) + key_position(), c.bias.row, rows, real};
      each_vector([&](int i, int j, int at) { store(s + at, load(s + at) + bias.at(i, j)); });
    }
    if (!sees_all)
      each_vector([&](int i, int j, int at) {
        vfloat hidden = first_lanes(real - j) ? splat(fill) : splat(-INF);
        store(s + at, lanes_of(seen[i] >> j) ? load(s + at) : hidden);
      });
  }

  u64 first_index() const { return ((b * c.H + h) * c.M + query_position()) * c.N + key_position(); }

  // A tile as a left operand. A product rounds its depth up to a whole word, which packing fills with zeros.
  Left along(float* x) const {
    if constexpr (PACK == 1) return {x, TILE, 1};
    else return pack_along(tile_words, TILE, Matrix<float>{x, TILE, rows, columns}), Left{tile_words, TILE, 1};
  }

  Left transposed(float* x) const {
    if constexpr (PACK == 1) return {x, 1, TILE};
    else return pack_across(tile_words, TILE, Matrix<float>{x, TILE, rows, columns}), Left{tile_words, 1, TILE};
  }
};

struct Forward : Worker {
  using Worker::Worker;
  Word* values_across = scratch.take<Word>(tiles * TILE / PACK * e_stride);
  float* out = scratch.take<float>(TILE * e_stride);
  float top[TILE], shift[TILE], decay[TILE];
  vfloat total[TILE];

  Word* values() const { return values_across + first_key / PACK * e_stride; }

  SEPARATE void run_block(i64 split) {
    look_ahead(split, c.out, c.E);
    pack_along(queries_along, d_words, block_of(c.q, c.D));
    for (bool skip = true, again = true; again; skip = false) {
      for (int i = 0; i < TILE; i++) top[i] = -INF, shift[i] = 0, total[i] = vfloat{};
      __builtin_memset(out, 0, round_up(rows, PANEL_ROWS) * e_stride * sizeof(float));
      each_tile(skip, [&] { pack_across(values(), e_stride, tile_of(c.v, c.E)); }, [&] { absorb_tile(); });
      again = false;
      for (int i = 0; i < rows && skip; i++) again |= top[i] <= floor && floor > -INF;
    }
    float sums[TILE] = {}, log_sums[TILE];
    for (int i = 0; i < rows; i++) sums[i] = reduce_sum(total[i]);
    for (int i = 0; i < rows; i += LANES) store(log_sums + i, log(load(sums + i)));
    for (int i = 0; i < rows; i++) {
      float *stats = c.stats.at<float>(b, h, stored_row() + i), empty = c.empty_row_log_sum;
      stats[0] = shift[i], stats[1] = sums[i] == 0 ? empty : log_sums[i];
      scale_row(i, gain / (sums[i] == 0 ? empty : sums[i]));
    }
    unpack(block_of(c.out, c.E), out, e_stride, 1);
  }

  void scale_row(int i, float factor) {
    for (float *p = out + i * e_stride, *end = p + e_stride; p < end; p += LANES) store(p, load(p) * factor);
  }

  // One step of the online softmax.
  SEPARATE void absorb_tile() {
    float *s = scores, tile_top[TILE] = {};
    const int width = columns;
    for (int i = 0; i < rows; i++) {
      vfloat largest = load(s + i * TILE);
      for (int j = LANES; j < width; j += LANES) largest = max(largest, load(s + i * TILE + j));
      tile_top[i] = reduce(largest, max<vfloat>);
    }
    for (int i = 0; i < rows; i += LANES) {
      vfloat before = load(top + i), now = max(load(tile_top + i), before), finite = now == -INF ? vfloat{} : now;
      store(top + i, now), store(shift + i, finite), store(decay + i, exp(before - finite));
    }
    for (int i = 0; i < rows; i++) {
      vfloat sum = total[i] * decay[i], row_shift = splat(shift[i]);
      for (int j = 0; j < width; j += LANES) {
        vfloat weights = exp(load(s + i * TILE + j) - row_shift);
        sum += weights;
        store(s + i * TILE + j, weights);
      }
      total[i] = sum;
      scale_row(i, decay[i]);
    }
    if (c.dropout)
      each_vector([s, key = random, bar = threshold, first = first_index(), N = c.N](int i, int j, int at) {
        store(s + at, keep_mask(key, first + i * N + j, bar) ? load(s + at) : vfloat{});
      });
    multiply({out, along(s), values(), e_stride, rows, (int)c.E, columns, true});
  }

  void finish_head(i64) {}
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

  Word* key_words() const { return keys_across + first_key / PACK * d_stride; }
  Word* values() const { return values_transposed + first_key * e_words; }

  SEPARATE void run_block(i64 split) {
    look_ahead(split, c.dq, c.D, c.grad, c.out);
    Matrix<Element> q = block_of(c.q, c.D), grad = block_of(c.grad, c.E), out = block_of(c.out, c.E);
    pack_along(queries_along, d_words, q), pack_along(grad_along, e_words, grad);
    if (PACK > 1) pack_across(queries_across, d_stride, q), pack_across(grad_across, e_stride, grad);
    bool skip = true;
    for (int i = 0; i < rows; i++) {
      const float* stats = c.stats.at<float>(b, h, stored_row() + i);
      shift[i] = stats[0], log_sum[i] = stats[1];
      skip &= shift[i] + log_sum[i] > floor;  // not NaN either
      vfloat sum = {};
      for (int e = 0; e < c.E; e += LANES) sum += grad.at(i, e) * out.at(i, e);
      delta[i] = reduce_sum(sum);
    }
    __builtin_memset(dq, 0, round_up(rows, PANEL_ROWS) * d_stride * sizeof(float));
    each_tile(skip, [&] { pack_tile(); }, [&] { differentiate_tile(split); });
    unpack(block_of(c.dq, c.D), dq, d_stride, c.scale);
  }

  void pack_tile() {
    pack_across(key_words(), d_stride, tile_of(c.k, c.D));
    pack_transposed(values(), TILE, tile_of(c.v, c.E));
    i64 padded = round_up(keys_in_tile(), PANEL_ROWS) * sizeof(float);
    __builtin_memset(dk + first_key * d_stride, 0, padded * d_stride);
    __builtin_memset(dv + first_key * e_stride, 0, padded * e_stride);
  }

  SEPARATE void differentiate_tile(i64 split) {
    float *s = scores, *ds = dscores, *slopes = cap_slopes;
    multiply({ds, {grad_along, e_words, 1}, values(), TILE, rows, columns, (int)c.E, false, gain});
    const bool drops = c.dropout;
    each_vector([&, key = random, bar = threshold, first = first_index(), N = c.N](int i, int j, int at) {
      vfloat weights = exp(load(s + at) - shift[i] - log_sum[i]), survivors = weights;
      if (drops) survivors *= keep_mask(key, first + i * N + j, bar) ? splat(1) : vfloat{};
      store(s + at, survivors);
      store(ds + at, survivors * load(ds + at) - weights * delta[i]);
    });
    if (!sees_all)
      each_vector([&](int i, int j, int at) { store(ds + at, lanes_of(seen[i] >> j) ? load(ds + at) : vfloat{}); });
    if (c.dbias.data) {
      float* dbias = c.dbias.of_split(split).at<float>(b, h, query_position()) + key_position();
      each_vector([&, stride = c.dbias.row, width = columns](int i, int j, int at) {
        int count = min(LANES, width - j);
        store(dbias + i * stride + j, load(dbias + i * stride + j, count) + load(ds + at), count);
      });
    }
    if (c.softcap) each_vector([&](int, int, int at) { store(ds + at, load(ds + at) * load(slopes + at)); });
    // The last panel of dk and dv reads a few columns past `columns`; their weights are zero or their keys padding.
    multiply({dv + first_key * e_stride, transposed(s), grad_across, e_stride, columns, (int)c.E, rows, true});
    multiply({dk + first_key * d_stride, transposed(ds), queries_across, d_stride, columns, (int)c.D, rows, true});
    multiply({dq, along(ds), key_words(), d_stride, rows, (int)c.D, columns, true});
  }

  SEPARATE void finish_head(i64 split) {
    auto write = [&](const View& x, i64 width, const float* sums, int stride, float scale) {
      sums = packed[tile] ? sums + first_key * stride : nullptr;
      if (c.splits == 1) unpack(tile_of(x, width), sums, stride, scale);
      else unpack(tile_of<float>(x.of_split(split), width), sums, stride, scale);
    };
    for (go_to(0); first_key < keys.count; go_to(tile + 1))
      write(c.dk, c.D, dk, d_stride, c.scale), write(c.dv, c.E, dv, e_stride, gain);
  }
};

// With no memory, returns how many bytes it needs.
template <class Pass>
i64 run(const Call& c, void* memory) {
  Scratch scratch = {(u64)memory};
  const BitMask kept(c, c.keep, scratch), bright(c, c.bias, scratch);
  const u64 each = Pass(c, kept, bright, {0}).scratch.next;
  if (!memory) return scratch.next + c.threads * each;
  // Batches and heads that add into the same entries of dbias stay in one task: no atomics, and a fixed order.
  const i64 batch_tasks = c.dbias.data && !c.dbias.batch ? 1 : c.B;
  const i64 head_tasks = c.dbias.data && !c.dbias.head ? 1 : c.G;
  const i64 tasks = batch_tasks * head_tasks * c.splits;
#pragma omp parallel num_threads(c.threads)
  {
    kept.fill<bool>(c.keep, c.N, [](vint keep) { return keep; });
    bright.fill<float>(c.bias, c.N, [](vfloat bias) { return ~(bias <= FAINT_BIAS); });
    Pass pass(c, kept, bright, {scratch.next + omp_get_thread_num() * each});
#pragma omp for schedule(dynamic, ceil_div(tasks, 16 * c.threads)) nowait
    for (i64 task = 0; task < tasks; task++) {
      const i64 split = task % c.splits, group = c.H / c.G;
      for (pass.b = task / c.splits / head_tasks; pass.b < c.B; pass.b += batch_tasks)
        for (pass.g = task / c.splits % head_tasks; pass.g < c.G; pass.g += head_tasks) {
          pass.queries = c.queries_of(pass.b), pass.keys = c.keys_of(pass.b);
          __builtin_memset(pass.packed, 0, pass.tiles);
          for (pass.h = pass.g * group; pass.h < (pass.g + 1) * group; pass.h++)
            for (pass.first_row = split * TILE; pass.first_row < pass.queries.count; pass.first_row += c.splits * TILE) {
              pass.rows = min<i64>(TILE, pass.queries.count - pass.first_row);
              pass.run_block(split);
            }
          pass.finish_head(split);
        }
    }
  }
  return 0;
}

extern "C" i64 forward(const Call* call, void* memory) { return run<Forward>(*call, memory); }
extern "C" i64 backward(const Call* call, void* memory) { return run<Backward>(*call, memory); }
