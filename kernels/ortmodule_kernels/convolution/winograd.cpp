// 3x3 convolutions of stride 1 on channels-last images, by Winograd's minimal filtering.
//
// A tile of SIDE x SIDE results is  A^T [(G w G^T) * (B^T x B)] A,  which takes SPAN^2 multiplications for each pair of
// channels where the definition takes 9 SIDE^2. Summed over channels, they are SPAN^2 matrix products, one for each
// "point". Everything is computed in float32. Define ELEMENT, the type of the images, and SIDE (2 or 4).
#define OPERAND float
#include "gemm.h"
#include "images.h"
using namespace gemm;

using Element = ELEMENT;
constexpr int SPAN = SIDE + 2, POINTS = SPAN * SPAN, TAPS = 9;
constexpr int PANEL = 2 * LANES;  // channels multiplied at a time
constexpr int SUMS = POINTS * PANEL + 16;  // from one row's sums to the next, which keeps them off the same cache sets

// ---- The transforms ----

template <int ROWS, int COLUMNS>
struct Table {
  float at[ROWS][COLUMNS];

  constexpr Table<COLUMNS, ROWS> transposed() const {
    Table<COLUMNS, ROWS> other = {};
    for (int i = 0; i < ROWS * COLUMNS; i++) other.at[i % COLUMNS][i / COLUMNS] = at[i / COLUMNS][i % COLUMNS];
    return other;
  }
};

// Toom-Cook evaluation and interpolation at these nodes and at infinity. The usual 1 and 2 round several times worse.
constexpr double NODES[] = {0, SIDE == 2 ? 1 : 0.625, SIDE == 2 ? -1 : -0.625, 1.5, -1.5};

constexpr Table<SPAN, SPAN> interpolation() {
  Table<SPAN, SPAN> table = {};
  for (int i = 0; i < SPAN; i++) {
    float* product = table.at[i];  // the coefficients of the product of (x - node) over the other nodes
    product[0] = 1;
    for (int node = 0; node < SPAN - 1; node++)
      for (int k = SPAN - 1; node != i && k >= 0; k--) product[k] = (k ? product[k - 1] : 0) - NODES[node] * product[k];
  }
  return table;
}

template <int TERMS>
constexpr Table<SPAN, TERMS> evaluation(bool scaled) {
  Table<SPAN, TERMS> table = {};
  for (int i = 0; i < SPAN - 1; i++) {
    double term = 1;
    for (int node = 0; scaled && node < SPAN - 1; node++) term /= node == i ? 1 : NODES[i] - NODES[node];
    for (int k = 0; k < TERMS; k++, term *= NODES[i]) table.at[i][k] = term;
  }
  table.at[SPAN - 1][TERMS - 1] = 1;
  return table;
}

constexpr auto BT = interpolation();
constexpr auto G = evaluation<3>(true);
constexpr auto A = evaluation<SIDE>(false);
constexpr auto GT = G.transposed();
constexpr auto AT = A.transposed();

// Unrolled, so that the zeros and ones of the table cost nothing.
template <int ROWS, int COLUMNS, class Put>
SIMD_INLINE void apply(const Table<ROWS, COLUMNS>& table, const vfloat (&x)[COLUMNS], Put put) {
#pragma GCC unroll 6
  for (int i = 0; i < ROWS; i++) {
    vfloat sum = splat(-0.f);
#pragma GCC unroll 6
    for (int j = 0; j < COLUMNS; j++)
      if (table.at[i][j] != 0) sum += table.at[i][j] * x[j];
    put(i, sum);
  }
}

// table @ x @ table^T, where get(i, j) reads x and put(i, j, value) takes the result.
template <int ROWS, int COLUMNS, class Get, class Put>
SIMD_INLINE void sandwich(const Table<ROWS, COLUMNS>& table, Get get, Put put) {
  vfloat half[ROWS][COLUMNS];
  for (int j = 0; j < COLUMNS; j++) {
    vfloat column[COLUMNS];
#pragma GCC unroll 6
    for (int i = 0; i < COLUMNS; i++) column[i] = get(i, j);
    apply(table, column, [&](int i, vfloat value) { half[i][j] = value; });
  }
  for (int i = 0; i < ROWS; i++) apply(table, half[i], [&](int j, vfloat value) { put(i, j, value); });
}

// ---- Images and filters ----

struct Image {
  Element* data;
  i64 height, width, channels, pad_top, pad_left;
};

// The tiles that cover a batch of results.
struct Tiling {
  i64 down, across, count;
  Tiling(const Image& result, i64 batch)
      : down(divide_up(result.height, SIDE)), across(divide_up(result.width, SIDE)), count(batch * down * across) {}
};

// The SIZE x SIZE pixels of one tile. Those outside the image read as zero and are not written.
template <int SIZE>
struct Window {
  Element* pixels[SIZE][SIZE];

  Window(const Image& image, const Tiling& tiling, i64 tile) {
    i64 row = tile / tiling.across, sample = row / tiling.down;
    i64 top = row % tiling.down * SIDE - image.pad_top, left = tile % tiling.across * SIDE - image.pad_left;
    for (i64 y = top; y < top + SIZE; y++)
      for (i64 x = left; x < left + SIZE; x++) {
        bool inside = (u64)y < (u64)image.height && (u64)x < (u64)image.width;
        i64 pixel = (sample * image.height + y) * image.width + x;
        pixels[y - top][x - left] = inside ? image.data + pixel * image.channels : nullptr;
      }
  }
};

// Transforms all channels of a tile. Channel c of a point goes to to[point * point_stride + c / PANEL * panel_stride].
template <auto& TABLE, int SIZE>
static void transform_tile(const Image& image, const Tiling& tiling, i64 tile, float* to, i64 point_stride,
                           i64 panel_stride) {
  Window<SIZE> window(image, tiling, tile);
  for (i64 c = 0; c < divide_up(image.channels, PANEL) * PANEL; c += LANES) {
    int count = lanes_of(image.channels - c);
    float* first = to + c / PANEL * panel_stride + c % PANEL;
    auto get = [&](int i, int j) {
      if (!window.pixels[i][j]) return vfloat{};
      __builtin_prefetch(window.pixels[i][j] + SIDE * image.channels + c, 0, 2);  // for the next tile
      return load(window.pixels[i][j] + c, count);
    };
    sandwich(TABLE, get, [&](int i, int j, vfloat value) { store(first + (i * SPAN + j) * point_stride, value); });
  }
}

// Lane i of taps[t] is filters[i * stride + t].
SIMD_INLINE void load_filters(const float* filters, i64 stride, int count, vfloat* taps) {
#pragma GCC unroll 3
  for (int first = 0; first < TAPS; first += LANES) {
    vfloat block[LANES];
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++)
      block[i] = load(filters + i * stride + first, i < count ? lanes_of(TAPS - first) : 0);
    transpose(block);
#pragma GCC unroll 16
    for (int t = 0; t < lanes_of(TAPS - first); t++) taps[first + t] = block[t];
  }
}

// The other way round, for adjacent filters.
SIMD_INLINE void store_filters(float* filters, int count, const vfloat* taps, bool adds) {
#pragma GCC unroll 3
  for (int first = 0; first < TAPS; first += LANES) {
    vfloat block[LANES];
#pragma GCC unroll 16
    for (int t = 0; t < LANES; t++) block[t] = first + t < TAPS ? taps[first + t] : vfloat{};
    transpose(block);
    float* to = filters + first;
    if (adds)  // all loads first: they overlap the stores of their neighbours
      for (int i = 0; i < count; i++) block[i] += load(to + i * TAPS, lanes_of(TAPS - first));
    for (int i = 0; i < count; i++) store(to + i * TAPS, block[i], lanes_of(TAPS - first));
  }
}

// The pixels of some tiles, roughly. They are needed next, and asked for bit by bit while the multipliers are busy.
struct Upcoming {
  const char *next = nullptr, *end = nullptr;

  Upcoming() = default;
  Upcoming(const Image& image, i64 batch, const Tiling& tiling, i64 first, i64 count) {
    const i64 pixels = batch * image.height * image.width;
    const i64 last = least(pixels * (first + count) / tiling.count + SIDE * image.width, pixels);
    next = (const char*)(image.data + least(pixels * first / tiling.count, last) * image.channels);
    end = (const char*)(image.data + last * image.channels);
  }
  void ask_for(i64 lines) {
    for (; lines > 0 && next < end; lines--, next += 64) __builtin_prefetch(next, 0, 2);
  }
};

// For each of `count` rows, rounded up to whole tiles: sums[row * SUMS + j] = a[row] . panel[:, j].
__attribute__((noinline)) static void multiply_point(const float* a, i64 row_stride, i64 step, i64 count,
                                                     const float* panel, i64 depth, float* sums, Upcoming& upcoming) {
  for (i64 first = 0; first < count; first += TILE_ROWS) {
    upcoming.ask_for(depth * TILE_ROWS / 32);
    const float* rows[TILE_ROWS];
    for (int i = 0; i < TILE_ROWS; i++) rows[i] = a + least(first + i, count - 1) * row_stride;
    vfloat totals[TILE_ROWS][PANEL / LANES] = {};
    add_products(totals, rows, step, panel, PANEL, depth, [](i64) {});
    float* to = sums + first * SUMS;
    for_sums(totals, [&](int i, int j, vfloat sum) INLINE { store(to + i * SUMS + j * LANES, sum); });
  }
}

// An extra cache line between arrays that are walked side by side keeps them off the same cache sets.
SIMD_INLINE i64 spaced(i64 floats) { return (divide_up(floats, 16) | 1) * 16; }

// Both entry points return the floats of scratch memory they need when `scratch` is null. Otherwise they return whether
// the result is finite: the transforms mix neighbours, so an infinity must be left to a direct convolution.

// ---- result = image * filters, which is also the input gradient, with the filters flipped and their axes swapped ----

extern "C" i64 convolve(const Image* given, const float* filters, const float* bias, bool backward,
                        const Image* wanted, i64 batch, float* scratch, int threads) {
  constexpr i64 BLOCK = 24;  // tiles
  const Image image = *given, result = *wanted;
  const Tiling tiling(result, batch);
  const i64 depth = image.channels, panels = divide_up(result.channels, PANEL), blocks = divide_up(tiling.count, BLOCK);
  const i64 in_stride = TAPS * (backward ? result.channels : 1), out_stride = TAPS * (backward ? 1 : depth);
  const i64 row = spaced(divide_up(depth, PANEL) * PANEL);
  const i64 tile_point = spaced(least(tiling.count, BLOCK) * row), filter_point = spaced(depth * PANEL);

  // The smaller side is transformed whole and shared. The other is transformed piece by piece, just before its use.
  const bool shares_filters = result.channels < tiling.count;
  const i64 shared_count = shares_filters ? panels : blocks, own_count = shares_filters ? blocks : panels;
  const i64 shared_size = POINTS * (shares_filters ? filter_point : tile_point);
  const i64 own_size = POINTS * (shares_filters ? tile_point : filter_point), sums_size = BLOCK * SUMS;
  if (!scratch) return shared_count * shared_size + threads * (own_size + sums_size);

  auto transform_filters = [&](i64 panel, float* to) {
    for (i64 in = 0; in < depth; in++)
      for (int lane = 0; lane < PANEL; lane += LANES) {
        i64 out = panel * PANEL + lane;
        const float* first = filters + in * in_stride + out * out_stride;
        for (int i = 0; i < LANES; i++) __builtin_prefetch(first + 6 * in_stride + i * out_stride);
        vfloat taps[TAPS];
        load_filters(first, out_stride, lanes_of(result.channels - out), taps);
        sandwich(
            G, [&](int i, int j) { return taps[backward ? TAPS - 1 - 3 * i - j : 3 * i + j]; },
            [&](int i, int j, vfloat value) { store(to + (i * SPAN + j) * filter_point + in * PANEL + lane, value); });
      }
  };
  auto transform_piece = [&](bool of_filters, i64 index, float* to) __attribute__((noinline)) {
    if (of_filters) return transform_filters(index, to);
    for (i64 t = 0; t < least(tiling.count - index * BLOCK, BLOCK); t++)
      transform_tile<BT, SPAN>(image, tiling, index * BLOCK + t, to + t * row, tile_point, PANEL);
  };
  auto produce = [&](i64 block, const float* tiles, i64 panel, const float* weights, float* sums, Upcoming& upcoming) {
    i64 count = least(tiling.count - block * BLOCK, BLOCK);
    for (int p = 0; p < POINTS; p++)
      multiply_point(tiles + p * tile_point, row, 1, count, weights + p * filter_point, depth, sums + p * PANEL,
                     upcoming);
    vfloat poison = {};
    for (i64 t = 0; t < count; t++, sums += SUMS) {
      Window<SIDE> window(result, tiling, block * BLOCK + t);
      for (i64 c = panel * PANEL; c < least(result.channels, (panel + 1) * PANEL); c += LANES) {
        int lanes = lanes_of(result.channels - c);
        vfloat offset = bias ? load(bias + c, lanes) : vfloat{};
        sandwich(
            AT, [&](int i, int j) { return load(sums + (i * SPAN + j) * PANEL + c % PANEL); },
            [&](int i, int j, vfloat value) {
              poison = (vfloat)((vint)poison | (vint)(value - value));
              if (window.pixels[i][j]) store(window.pixels[i][j] + c, value + offset, lanes);
            });
      }
    }
    return reduce_sum(poison) == 0;
  };

  bool finite = true;
#pragma omp parallel num_threads(threads) reduction(&& : finite)
  {
    float* own = scratch + shared_count * shared_size + omp_get_thread_num() * (own_size + sums_size);
#pragma omp for schedule(static)
    for (i64 s = 0; s < shared_count; s++) transform_piece(shares_filters, s, scratch + s * shared_size);
    const Share pairs(own_count * shared_count);  // threads that divide a piece's pairs each transform it
    Upcoming upcoming;
    for (i64 pair = pairs.begin; pair < pairs.end; pair++) {
      const i64 o = pair / shared_count, s = pair % shared_count;
      if (!s || pair == pairs.begin) transform_piece(!shares_filters, o, own);
      if (shares_filters && s < 2) upcoming = Upcoming(s ? image : result, batch, tiling, (o + s) * BLOCK, BLOCK);
      const float* shared = scratch + s * shared_size;
      finite &= produce(shares_filters ? o : s, shares_filters ? own : shared, shares_filters ? s : o,
                        shares_filters ? shared : own, own + own_size, upcoming);
    }
  }
  return finite;
}

// ---- The filters' gradient, G^T [the sum over tiles of (A grad A^T) * (B^T x B)] G ----

extern "C" i64 correlate(const Image* given, const Image* gradient, float* filters, i64 batch, float* scratch,
                         int threads) {
  const Image image = *given, grad = *gradient;
  const Tiling tiling(grad, batch);
  const i64 in_panels = divide_up(image.channels, PANEL), out_panels = divide_up(grad.channels, PANEL);
  const i64 pairs = in_panels * out_panels, set_size = grad.channels * image.channels * TAPS;
  // With fewer pairs of panels than threads, the tiles are shared out too. Each share sums its own set of filters.
  const i64 sets = threads < 2 * pairs ? 1 : least(threads / pairs, divide_up(tiling.count, 16));
  const i64 longest = divide_up(tiling.count, sets), chunk = even_block(longest, 128, 1);  // transformed at a time
  const i64 point = spaced(chunk * PANEL), panel = POINTS * point, sums_size = PANEL * SUMS;
  const i64 chunk_size = (in_panels + out_panels) * panel, other_sets = sets * chunk_size + threads * sums_size;
  if (!scratch) return other_sets + (sets - 1) * set_size;
  auto set_of = [&](i64 set) { return set ? scratch + other_sets + (set - 1) * set_size : filters; };

  bool finite = true;
#pragma omp parallel num_threads(threads) reduction(&& : finite)
  for (i64 first = 0; first < longest; first += chunk) {
    float* sums = scratch + sets * chunk_size + omp_get_thread_num() * sums_size;
#pragma omp for schedule(static)
    for (i64 index = 0; index < sets * chunk; index++) {
      const Share tiles(tiling.count, index / chunk, sets);
      const i64 t = index % chunk, tile = tiles.begin + first + t;
      if (tile >= tiles.end) continue;
      float *inputs = scratch + index / chunk * chunk_size, *grads = inputs + in_panels * panel;
      transform_tile<BT, SPAN>(image, tiling, tile, inputs + t * PANEL, point, panel);
      transform_tile<A, SIDE>(grad, tiling, tile, grads + t * PANEL, point, panel);
    }
#pragma omp for schedule(static)
    for (i64 task = 0; task < sets * pairs; task++) {
      const Share tiles(tiling.count, task / pairs, sets);
      const i64 count = least(tiles.end - tiles.begin - first, chunk), pair = task % pairs;
      const i64 out = pair / in_panels * PANEL, in = pair % in_panels * PANEL, rows = least(grad.channels - out, PANEL);
      const float *inputs = scratch + task / pairs * chunk_size, *grads = inputs + in_panels * panel;
      const float *left = grads + out / PANEL * panel, *right = inputs + in / PANEL * panel;
      float* set = set_of(task / pairs);
      auto filter = [&](i64 row, i64 c) { return set + ((out + row) * image.channels + c) * TAPS; };
      Upcoming nothing;
      for (int p = 0; p < POINTS; p++) {
        for (i64 row = p; row < rows; row += POINTS)
          for (int line = 0; line < PANEL * TAPS; line += 16) __builtin_prefetch(filter(row, in) + line, 1, 2);
        multiply_point(left + p * point, 1, PANEL, rows, right + p * point, count, sums + p * PANEL, nothing);
      }
      vfloat poison = {};
      for (i64 row = 0; row < rows; row++)
        for (i64 c = in; c < least(image.channels, in + PANEL); c += LANES) {
          vfloat taps[TAPS];
          sandwich(
              GT, [&](int i, int j) { return load(sums + row * SUMS + (i * SPAN + j) * PANEL + c - in); },
              [&](int i, int j, vfloat value) {
                poison = (vfloat)((vint)poison | (vint)(value - value));
                taps[3 * i + j] = value;
              });
          store_filters(filter(row, c), lanes_of(image.channels - c), taps, first);
        }
      finite = finite && reduce_sum(poison) == 0;
    }
  }
  if (sets == 1) return finite;
#pragma omp parallel for num_threads(threads) schedule(static)
  for (i64 at = 0; at < set_size; at += LANES) {
    const int lanes = lanes_of(set_size - at);
    vfloat total = {};
    for (i64 set = 0; set < sets; set++) total += load(set_of(set) + at, lanes);
    store(filters + at, total, lanes);
  }
  return finite;
}
