// The walk over attention's scores that forward and backward share.
//
// A thread takes one key head, packs its tiles of keys and values as they are first needed, and passes the blocks of
// queries that read this head over them. One bit for each score says what the masks leave of a tile. That is covered
// with a few rectangles, the "patches", and nothing else is computed. Each step of the formula is a short pass over a
// patch, made only if the call needs it.

constexpr int TILE = 64;   // keys in a tile, and queries in a block
constexpr int GRAIN = 16;  // a patch starts at a multiple of this, both ways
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
  i64 parts;   // runs of sequences that are one task; dbias has a batch for each
  i64 splits;  // tasks that share a key head; past one, each has its own float dk and dv
  i64 threads;
  u64 seed;
  double scale, softcap, fill, empty_row_log_sum, dropout;

  Span queries_of(i64 b) const { return queries ? queries[b] : Span{0, 0, M}; }
  Span keys_of(i64 b) const { return keys ? keys[b] : Span{0, 0, N}; }
  bool heads_share_dbias() const { return dbias.data && !dbias.head; }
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

// ---- Masks as bits ----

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

// Which of up to 64 keys may have weight.
SIMD_INLINE u64 open_keys(const float* bias, int count) {
  u64 bits = 0;
  each_vector(count, [&](int j, int lanes) INLINE { bits |= bits_of(~(load(bias + j, lanes) <= FAINT_BIAS)) << j; });
  return bits;
}

SIMD_INLINE u64 open_keys(const bool* keep, int count) {
  u64 bits = 0;
#if SIMD_AVX512
  if (count == 64) {
    asm("vptestmb %1, %1, %0" : "=k"(bits) : "v"(load((const float*)keep)));
    return bits;
  }
#endif
  int j = 0;
  for (u64 bytes; j + 8 <= count; j += 8) {
    __builtin_memcpy(&bytes, keep + j, 8);
    constexpr u64 LOW = 0x7f7f7f7f7f7f7f7f;  // the product gathers the high bits, which are set in each nonzero byte
    bits |= ((((bytes & LOW) + LOW) | bytes) & ~LOW) * 0x0002040810204081 >> 56 << j;
  }
  for (; j < count; j++) bits |= u64(((const u8*)keep)[j] != 0) << j;
  return bits;
}

// A mask with one bit for each entry. It is made once, for all heads that share it.
struct BitMask {
  View words = {};  // a head's rows, and after them the union of each TILE rows
  i64 batches, heads, rows, blocks, width;

  BitMask(const Call& c, const View& mask, Scratch& scratch)
      : batches(mask.batch ? c.B : 1), heads(mask.head ? c.H : 1), rows(mask.row ? c.M : 1),
        blocks(ceil_div(rows, TILE)), width(ceil_div(c.N, 64)) {
    if (!mask.data) return;
    const i64 head = (rows + blocks) * width;
    words = {scratch.take<u64>(batches * heads * head), 0, mask.batch ? heads * head : 0, mask.head ? head : 0,
             mask.row ? width : 0};
  }

  template <class T>
  void fill(const View& mask, i64 keys) const {
    if (!words.data) return;
#pragma omp for
    for (i64 task = 0; task < batches * heads * blocks; task++) {
      const i64 b = task / blocks / heads, h = task / blocks % heads, block = task % blocks;
      u64* any = words.at<u64>(b, h, rows + block);  // a mask of one row is its own union
      __builtin_memset(any, 0, width * sizeof(u64));
      for (i64 i = block * TILE; i < min((block + 1) * TILE, rows); i++)
        for (i64 j = 0; j < keys; j += 64) {
          const u64 word = open_keys(mask.at<T>(b, h, i) + j, min<i64>(64, keys - j));
          words.at<u64>(b, h, i)[j / 64] = word, any[j / 64] |= word;
        }
    }
  }

  // The bits of query i, for the 64 keys from j on.
  u64 at(i64 b, i64 h, i64 i, u64 j) const {
    if (!words.data) return ~0ull;
    const u64 *word = words.at<u64>(b, h, i) + j / 64, shift = j % 64;
    return shift && i64(j / 64 + 1) < width ? word[0] >> shift | word[1] << (64 - shift) : word[0] >> shift;
  }

  // At least the bits of up to TILE queries from i on.
  u64 near(i64 b, i64 h, i64 i, int count, u64 j) const {
    return at(b, h, rows + i / TILE, j) | at(b, h, rows + (i + count - 1) / TILE, j);
  }
};

// ---- The walk ----

// e^x for x that is at most about 0. Below 2^-110 it is zero: some processors are very slow on subnormal numbers, and
// a mask of -100 would make them by the thousand.
SIMD_INLINE vfloat weight_of(vfloat x) {
  vfloat power = x * 1.44269504088896341f, shifted = power + (ROUNDER + 127);
  vfloat fraction = polynomial(power - (shifted - (ROUNDER + 127)), 1.f, 0.693147004f, 0.240222469f, 0.0555071123f,
                               0.00967129413f, 0.0013269406f);
  return power < -110.f ? vfloat{} : fraction * (vfloat)((vuint)shifted << 23);
}

struct KeyHead { i64 b, g; };

struct Worker {
  const Call c;
  const BitMask kept, bright;  // bright: the bias is not faint
  const i64 tiles = ceil_div(c.N, TILE), group = c.H / c.G;
  const int d_stride = round_up(c.D, LANES), e_stride = round_up(c.E, LANES);
  const int d_words = round_up(ceil_div(c.D, PACK), LANES), e_words = round_up(ceil_div(c.E, PACK), LANES);
  const RandomKey random = random_key(c.seed);
  const i32 threshold = drop_threshold(c.dropout);
  const float gain = c.dropout < 1 ? 1 / (1 - c.dropout) : 0;
  const bool has_band = c.behind < c.M || c.ahead < c.N;
  // Hidden keys and faint biases weigh exactly nothing in a row that has a score above this. Other rows skip nothing.
  const float floor = max(c.keep.data || has_band ? (float)c.fill + 128 : -INF,
                          bright.words.data ? FAINT_BIAS / 1e10f : -INF);
  Scratch scratch;
  bool* packed = scratch.take<bool>(tiles);
  Word* keys_transposed = scratch.take<Word>(tiles * d_words * TILE);
  Word* queries_along = scratch.take<Word>(TILE * d_words);
  Word* patch_words = scratch.take<Word>(TILE * TILE);
  float* scores = scratch.take<float>(TILE * TILE);
  float* cap_slopes = scratch.take<float>(TILE * TILE);

  i64 part, split, b, g, h;
  Span queries, keys;
  KeyHead next;
  i64 block_start, tile_start;  // within the spans
  int block_rows;
  u64 seen[TILE], seen_by_all;  // of the tile's keys
  int row, rows, column, columns;  // the patch, within its block and tile
  Wishes wishes;

  Worker(const Call& c, const BitMask& kept, const BitMask& bright, Scratch scratch)
      : c(c), kept(kept), bright(bright), scratch(scratch) {}

  int tile_keys() const { return min<i64>(TILE, keys.count - tile_start); }
  i64 first_query() const { return queries.first + block_start + row; }  // of the patch, as the masks count
  i64 first_key() const { return keys.first + tile_start + column; }
  u64 first_draw() const { return ((b * c.H + h) * c.M + first_query()) * c.N + first_key(); }

  template <class T = Element>
  Matrix<T> block_of(const View& x, i64 width) const {
    return x.rows<T>(b, h, queries.offset + block_start, block_rows, width);
  }

  template <class T = Element>
  Matrix<T> tile_of(const View& x, i64 width) const {
    return x.rows<T>(b, g, keys.offset + tile_start, tile_keys(), width);
  }

  void multiply(const Product& product) { ::multiply(product, wishes); }

  // The splits take the blocks of a group in turns. If its heads share dbias, a row stays with one split.
  i64 first_block(i64 head) const {
    const i64 before = c.heads_share_dbias() ? 0 : head % group * ceil_div(queries.count, TILE);
    return (split + c.splits - before % c.splits) % c.splits * TILE;
  }

  template <class Visit>
  void each_block(Visit visit) {
    queries = c.queries_of(b), keys = c.keys_of(b);
    __builtin_memset(packed, 0, tiles);
    for (h = g * group; h < (g + 1) * group; h++)
      for (block_start = first_block(h); block_start < queries.count; block_start += c.splits * TILE) {
        block_rows = min<i64>(TILE, queries.count - block_start);
        visit();
      }
  }

  template <class T = Element>
  void wish(const View& x, i64 b, i64 h, Span span, i64 first, i64 width) {
    if (first < span.count) wishes.add(x.rows<T>(b, h, span.offset + first, min<i64>(span.count - first, TILE), width));
  }

  // Asks for what this block will write and what the next will read.
  template <class... Views>
  void wish_for_next_block(const View& result, i64 result_width, const Views&... like_out) {
    wishes.clear();
    wish(result, b, h, queries, block_start, result_width);
    i64 next_b = b, next_h = h, first = block_start + c.splits * TILE;
    if (first >= queries.count) {
      if ((h + 1) % group) first = first_block(++next_h);
      else next_b = next.b, next_h = next.g * group, first = split * TILE;
    }
    if (next_b == c.B) return;
    const Span span = c.queries_of(next_b);
    wish(c.q, next_b, next_h, span, first, c.D), (wish(like_out, next_b, next_h, span, first, c.E), ...);
    if (!c.bias.batch || !c.bias.row || c.N > 4 * TILE) return;  // else it is in the cache, or its rows are foreseen
    const Span positions = {span.first, 0, span.count};
    wish<float>(c.bias, next_b, next_h, positions, first, c.N);
    if (c.dbias.data) wish<float>(c.dbias, next_b, next_h, positions, first, c.N);
  }

  // The same for a tile, whose gradients would not stay in the cache beside those of many others.
  void wish_for_next_tile() {
    auto wish_tile = [&](const View& like_k, const View& like_v, KeyHead head, i64 first) {
      const Span span = c.keys_of(head.b);
      wish(like_k, head.b, head.g, span, first, c.D), wish(like_v, head.b, head.g, span, first, c.E);
    };
    if (tile_start + TILE < keys.count) wish_tile(c.k, c.v, {b, g}, tile_start + TILE);
    else if (next.b < c.B) wish_tile(c.k, c.v, next, 0);
    if (c.dk.data && c.splits == 1 && keys.count <= 8 * TILE) wish_tile(c.dk, c.dv, {b, g}, tile_start);
  }

  // step(i, j, where that is in a patch of scratch memory), for the vectors of columns that are `wanted`.
  template <class Step>
  INLINE void each_score(Step step, u64 wanted = ~0ull) const {
    for (int j = 0, count = rows, width = columns; j < width; j += LANES)
      if (wanted >> j & low_bits(LANES))
        for (int i = 0; i < count; i++) step(i, j, i * TILE + j);
  }

  // Sets what is not seen in a patch to `hidden(j)`.
  template <class Hidden>
  INLINE void hide(float* x, Hidden hidden) const {
    each_score([=, bits = seen + row, first = column](int i, int j, int at) {
      store(x + at, lanes_of(bits[i] >> (first + j)) ? load(x + at) : hidden(j));
    }, ~seen_by_all >> column);
  }

  // Calls `visit` at each patch of the block, with `scores` filled, and before that `pack` at a tile's first use.
  template <class Pack, class Visit>
  void each_patch(bool skip, Pack pack, Visit visit) {
    const i64 diagonal = queries.first + block_start - keys.first, begin = skip ? max<i64>(diagonal - c.behind, 0) : 0;
    const i64 end = skip ? min(diagonal + block_rows + c.ahead, keys.count) : keys.count;
    for (tile_start = begin / TILE * TILE; tile_start < end; tile_start += TILE) {
      u64 needed[TILE / GRAIN];
      if (!look(skip, needed)) continue;
      if (!packed[tile_start / TILE]) {
        pack_transposed(keys_transposed + tile_start * d_words, TILE, tile_of(c.k, c.D));
        pack();
        packed[tile_start / TILE] = true;
        wish_for_next_tile();
      }
      for (row = 0; row < block_rows; row += rows)
        if (choose_patch(needed)) score(), visit();
    }
  }

  // Sets `seen`, and the keys that each GRAIN rows need. False if they need none.
  SEPARATE bool look(bool skip, u64* needed) {
    const i64 query = queries.first + block_start, key = keys.first + tile_start, diagonal = query - key;
    const u64 real = low_bits(tile_keys());
    if (skip && !(real & kept.near(b, h, query, block_rows, key) & bright.near(b, h, query, block_rows, key)))
      return false;
    const bool meets_band = diagonal + c.ahead + 1 < tile_keys() || diagonal + block_rows - 1 > c.behind;
    if (!meets_band && !kept.words.row && !bright.words.row) {  // all rows are alike
      seen_by_all = real & kept.at(b, h, 0, key);
      for (int i = 0; i < TILE; i++) seen[i] = seen_by_all;
      for (int i = 0; i < TILE / GRAIN; i++) needed[i] = skip ? seen_by_all & bright.at(b, h, 0, key) : real;
      return true;
    }
    u64 any = 0, all = ~0ull;
    for (int first = 0; first < block_rows; first += GRAIN) {
      u64 need = skip ? 0 : real;
      for (int i = first; i < min(first + GRAIN, block_rows); i++) {
        u64 bits = real & kept.at(b, h, query + i, key);
        if (meets_band) bits &= low_bits(diagonal + i + c.ahead + 1) & ~low_bits(diagonal + i - c.behind);
        seen[i] = bits, all &= bits, need |= bits & bright.at(b, h, query + i, key);
      }
      any |= needed[first / GRAIN] = need;
    }
    seen_by_all = all;
    return any;
  }

  // From `row` on, takes as many rows as need the same grains of keys. False if that is none.
  bool choose_patch(const u64* needed) {
    auto grains = [](u64 bits) {
      return bits ? __builtin_ctzll(bits) / GRAIN * TILE + __builtin_clzll(bits) / GRAIN : -1;
    };
    u64 need = needed[row / GRAIN];
    for (rows = GRAIN; row + rows < block_rows && grains(needed[(row + rows) / GRAIN]) == grains(need); rows += GRAIN)
      need |= needed[(row + rows) / GRAIN];
    rows = min(rows, block_rows - row);
    if (!need) return false;
    column = __builtin_ctzll(need) / GRAIN * GRAIN, columns = 64 - __builtin_clzll(need) - column;
    return true;
  }

  SEPARATE void score() {
    float *s = scores, *slopes = cap_slopes, cap = c.softcap, fill = c.fill;
    multiply({s, {queries_along + row * d_words, d_words, 1}, keys_transposed + tile_start * d_words + column, TILE,
              rows, columns, (int)c.D, false, (float)c.scale});
    if (cap)
      each_score([=](int, int, int at) {
        vfloat squashed = tanh(load(s + at) * (1 / cap));
        store(s + at, squashed * cap);
        store(slopes + at, 1.f - squashed * squashed);
      });
    const int real = tile_keys() - column;
    if (c.bias.data)
      add_rows(Matrix<float>{s, TILE, rows, min<int>(real, round_up(columns, LANES))},
               c.bias.at<float>(b, h, first_query()) + first_key(), c.bias.row);
    hide(s, [=](int j) { return first_lanes(real - j) ? splat(fill) : splat(-INF); });
  }

  // A patch as a left operand. A product rounds its depth up to a whole word, which packing fills with zeros.
  Left along(float* x) const {
    if constexpr (PACK == 1) return {x, TILE, 1};
    else return pack_along(patch_words, TILE, Matrix<float>{x, TILE, rows, columns}), Left{patch_words, TILE, 1};
  }

  Left transposed(float* x) const {
    if constexpr (PACK == 1) return {x, 1, TILE};
    else return pack_across(patch_words, TILE, Matrix<float>{x, TILE, rows, columns}), Left{patch_words, 1, TILE};
  }
};
