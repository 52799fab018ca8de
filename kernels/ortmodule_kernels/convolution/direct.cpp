// Convolutions of float32 images with any window and groups, as matrix products whose rows are never copied: a table
// points at the pixels that each tap reads. A tile of ROWS by a few vectors is summed in registers.
#define OPERAND float
#include "unrolled.h"
#include "gemm.h"
#include "images.h"
using namespace gemm;

constexpr int ROWS = 6, MOST_VECTORS = TILE_ROWS == 8 ? 4 : 2;
constexpr int MOST_TAPS = 64;                             // along one axis
constexpr i64 CHUNK = LANES == 16 ? 80 << 10 : 32 << 10;  // floats of filters that stay in the L2 cache

struct Problem {
  Windows w;  // its channels are those of one group
  i64 outputs, groups;
  Strides image, result;
};

// The columns of a group's product are cut into panels of a few vectors, and a chunk of panels is worked on at a time.
// Each chunk is cut into as many slices as gives all threads the same number of them.
struct Plan {
  i64 vectors, panels, chunks, slices = 1;

  Plan(i64 columns, i64 depth, i64 groups, int threads) : vectors(divide_up(columns, LANES)) {
    panels = divide_up(vectors, depth * MOST_VECTORS * LANES > 2 * CHUNK ? 2 : MOST_VECTORS);
    chunks = least(panels, divide_up(vectors * LANES * depth, CHUNK));
    while (groups * chunks * slices % threads && groups * chunks * slices < 8 * threads) slices++;
  }
  i64 column(i64 panel) const { return vectors * panel / panels * LANES; }
  i64 widest_chunk() const { return divide_up(panels, chunks) * divide_up(vectors, panels) * LANES; }
};

// visit(row, vector)
template <int VECTORS, class Visit>
SIMD_INLINE void for_tile(Visit visit) {
  unrolled<ROWS>([&](int i) INLINE { unrolled<VECTORS>([&](int j) INLINE { visit(i, j); }); });
}

// sums[i] += left(i) * right[...]
template <int VECTORS, class Left>
SIMD_INLINE void add_outer_product(vfloat (&sums)[ROWS][VECTORS], Left left, const float* right) {
  vfloat b[VECTORS];
  unrolled<VECTORS>([&](int j) INLINE { b[j] = in_register(load(right + j * LANES)); });
  for_tile<VECTORS>([&](int i, int j) INLINE { sums[i][j] += left(i) * b[j]; });
}

// use(Vectors<n>()) for the n vectors of a panel's width.
template <int N>
struct Vectors {};

template <int N = MOST_VECTORS, class Use>
SIMD_INLINE void with_vectors(i64 width, Use use) {
  if (width == N * LANES) use(Vectors<N>());
  else if constexpr (N > 1) with_vectors<N - 1>(width, use);
}

// put(k, the elements from[lane * stride + k] of `lanes` rows) for each k below `length`.
template <class Put>
SIMD_INLINE void for_columns(const float* from, i64 stride, int lanes, i64 length, Put put) {
  for (i64 k = 0; k < length; k += LANES) {
    const int count = lanes_of(length - k);
    vfloat block[LANES];
    unrolled<LANES>([&](int i) INLINE {
      __builtin_prefetch(from + i * stride + k + 4 * LANES, 0, 2);
      block[i] = load(from + i * stride + k, i < lanes ? count : 0);
    });
    transpose(block);
    for (int i = 0; i < count; i++) put(k + i, block[i]);
  }
}

// ---- The result, and the image's gradient ----

// Positions along an axis that the same taps reach. Forward has one phase, and backward one for each step of a stride.
struct Phase {
  i64 first, step, count;        // what is written
  i64 source_step, source_size;  // the i-th of them reads i * source_step + offset[term]
  int terms = 0, tap[MOST_TAPS];
  i64 offset[MOST_TAPS];

  Phase(const Axis& axis, bool backward, i64 first)
      : first(first),
        step(backward ? axis.stride : 1),
        count(backward ? divide_up(axis.size - first, step) : axis.result_size),
        source_step(backward ? 1 : axis.stride),
        source_size(backward ? axis.result_size : axis.size) {
    for (int t = 0; t < axis.taps; t++) {
      i64 distance = t * axis.dilation - axis.padding - first;
      if (distance % step == 0) offset[terms] = backward ? -distance / step : distance, tap[terms++] = t;
    }
  }
};

// What one tap contributes to a tile.
struct Term {
  const float* pixels[ROWS];
  i64 tap;
};

struct Tile {
  Term* terms;
  int count;
  i64 depth;
  const float* bias;
  i64 source_ahead, source_pace, target_ahead;  // for prefetching: a later tile mostly lies further along the row
  float* targets[ROWS];
};

template <int VECTORS>
__attribute__((noinline)) static void convolve_tile(Vectors<VECTORS>, const Tile& tile, const float* panel, i64 column,
                                                    int last_lanes) {
  const i64 depth = tile.depth, pace = tile.source_pace;
  const float* bias = tile.bias;
  float* const* targets = tile.targets;
  auto lanes = [&](int j) INLINE { return j < VECTORS - 1 ? LANES : last_lanes; };
  for_tile<VECTORS>([&](int i, int j)
                        INLINE { __builtin_prefetch(targets[i] + tile.target_ahead + column + j * LANES, 1); });
  vfloat sums[ROWS][VECTORS] = {};
  for (const Term* term = tile.terms; term < tile.terms + tile.count; term++) {
    const float *weights = panel + term->tap * depth * VECTORS * LANES, *pixels[ROWS];
    unrolled<ROWS>([&](int i) INLINE { pixels[i] = term->pixels[i]; });
    const float* ahead = pixels[0] + tile.source_ahead;
    for (i64 k = 0; k < depth; k++, weights += VECTORS * LANES, ahead += pace) {
      __builtin_prefetch(ahead, 0, 2);
      add_outer_product(sums, [&](int i) INLINE { return pixels[i][k]; }, weights);
    }
  }
  if (bias) for_tile<VECTORS>([&](int i, int j) INLINE { sums[i][j] += load(bias + column + j * LANES, lanes(j)); });
  auto put = [&](int last) INLINE {
    unrolled<ROWS>([&](int i) INLINE {
      float* to = targets[i] + column;
      unrolled<VECTORS>([&](int j) INLINE { store(to + j * LANES, sums[i][j], j < VECTORS - 1 ? LANES : last); });
    });
  };
  last_lanes == LANES ? put(LANES) : put(last_lanes);
}

struct Operands {
  const float *from, *zeros;
  float* to;
  Strides source, target;
};

// finish(tile) for a slice of the pixels of one phase.
template <class Finish>
SIMD_INLINE void for_tiles(const Windows& w, const Operands o, const Phase& down, const Phase& across, i64 slice,
                           i64 slices, Tile tile, Finish finish) {
  const i64 pixels = w.batch * down.count * across.count;
  const i64 source_step = across.source_step * o.source.pixel, target_step = across.step * o.target.pixel;
  const i64 ahead = ROWS * divide_up(128, source_step + 1);
  tile.source_ahead = ahead * source_step, tile.source_pace = divide_up(ROWS * source_step, tile.depth);
  tile.target_ahead = 2 * ROWS * target_step;
  for (int i = 0; i < down.terms; i++)
    for (int j = 0; j < across.terms; j++) tile.terms[tile.count++].tap = down.tap[i] * w.across.taps + across.tap[j];

  const Share tiles(divide_up(pixels, ROWS), slice, slices);
  Cursor at(down.count, across.count, tiles.begin * ROWS);
  auto locate = [&](int first, auto visit_run) INLINE {  // visit_run(visit(i)) numbers pixels along the row
    float* target = o.to + at.sample * o.target.sample + (down.first + at.y * down.step) * o.target.row +
                    across.first * o.target.pixel + at.x * target_step;
    visit_run([&](int i) INLINE { tile.targets[first + i] = target + i * target_step; });
    Term* term = tile.terms;
    for (int i = 0; i < down.terms; i++) {
      const i64 y = at.y * down.source_step + down.offset[i];
      const u64 width = (u64)y < (u64)down.source_size ? across.source_size : 0;
      for (int j = 0; j < across.terms; j++, term++) {
        const u64 x = at.x * across.source_step + across.offset[j], step = across.source_step;
        const float* pixel = o.from + at.sample * o.source.sample + y * o.source.row + (i64)x * o.source.pixel;
        visit_run([&](int k)
                      INLINE { term->pixels[first + k] = x + k * step < width ? pixel + k * source_step : o.zeros; });
      }
    }
  };
  for (i64 index = tiles.begin; index < tiles.end; index++) {
    if (at.x + ROWS <= across.count) {
      locate(0, [](auto visit) INLINE { unrolled<ROWS>(visit); });
      at.x += ROWS - 1, at.advance();
    } else {
      for (int row = 0; row < ROWS; row++) {
        locate(row, [](auto visit) INLINE { visit(0); });
        if (index * ROWS + row + 1 < pixels) at.advance();  // the last tile repeats the last pixel
      }
    }
    finish(tile);
  }
}

// A panel is laid out [tap, depth, column].
static void pack_filters(const Problem& p, bool backward, const float* filters, i64 first, i64 width, float* panel) {
  const i64 taps = p.w.taps(), inputs = p.w.channels, filter = inputs * taps;
  for (i64 out = 0; backward && out < p.outputs; out++)
    for (i64 j = 0; j < width; j += LANES) {
      const float* from = filters + out * filter + (first + j) * taps;
      const int lanes = lanes_of(inputs - first - j);
      for (i64 line = 0; line < LANES * taps; line += 16) __builtin_prefetch(from + 4 * filter + line, 0, 2);
      auto put = [&](i64 tap, vfloat values) INLINE { store(panel + (tap * p.outputs + out) * width + j, values); };
      taps == 1 ? put(0, load(from, lanes)) : for_columns(from, taps, lanes, taps, put);
    }
  for (i64 j = 0; !backward && j < width; j += LANES) {
    i64 tap = 0, in = 0;
    for_columns(filters + (first + j) * filter, filter, lanes_of(p.outputs - first - j), filter,
                [&](i64, vfloat values) INLINE {
                  store(panel + (tap * inputs + in) * width + j, values);
                  if (++tap == taps) tap = 0, in++;
                });
  }
}

// Both entry points return the floats of scratch memory that they need, and do nothing else, when `scratch` is null.

extern "C" i64 convolve(const Problem* given, bool backward, const float* from, const float* filters, const float* bias,
                        float* to, float* scratch, int threads) {
  const Problem p = *given;
  const i64 depth = backward ? p.outputs : p.w.channels, columns = backward ? p.w.channels : p.outputs;
  const i64 taps = p.w.taps(), filter = taps * depth;
  const Plan plan(columns, filter, p.groups, threads);
  const i64 packed_size = plan.widest_chunk() * filter, own_size = packed_size + divide_up(depth, 16) * 16;
  if (!scratch) return threads * own_size;

#pragma omp parallel num_threads(threads) firstprivate(p, plan)
  {
    float *packed = scratch + omp_get_thread_num() * own_size, *zeros = packed + packed_size;
    __builtin_memset(zeros, 0, depth * sizeof *zeros);
    Term terms[taps];
    i64* starts = (i64*)__builtin_alloca((plan.panels + 1) * sizeof(i64));  // the columns of a chunk's panels
    const Share tasks(p.groups * plan.chunks * plan.slices);
    for (i64 task = tasks.begin; task < tasks.end; task++) {
      const i64 slice = task % plan.slices, group = task / plan.slices / plan.chunks;
      const Share chunk(plan.panels, task / plan.slices % plan.chunks, plan.chunks);
      const i64 panels = chunk.end - chunk.begin;
      for (i64 i = 0; i <= panels; i++) starts[i] = plan.column(chunk.begin + i);
      for (i64 i = 0; i < panels && (task == tasks.begin || !slice); i++)
        pack_filters(p, backward, filters + group * columns * filter, starts[i], starts[i + 1] - starts[i],
                     packed + (starts[i] - starts[0]) * filter);

      const Operands own = {from + group * depth, zeros, to + group * columns, backward ? p.result : p.image,
                            backward ? p.image : p.result};
      auto finish = [&](const Tile& tile) INLINE {
        for (i64 i = 0; i < panels; i++)
          with_vectors(starts[i + 1] - starts[i], [&](auto vectors) INLINE {
            convolve_tile(vectors, tile, packed + (starts[i] - starts[0]) * filter, starts[i],
                          lanes_of(columns - starts[i + 1] + LANES));
          });
      };
      const Tile tile = {terms, 0, depth, bias ? bias + group * columns : nullptr};
      for (i64 y = 0; y < (backward ? least(p.w.down.stride, p.w.down.size) : 1); y++)
        for (i64 x = 0; x < (backward ? least(p.w.across.stride, p.w.across.size) : 1); x++)
          for_tiles(p.w, own, Phase(p.w.down, backward, y), Phase(p.w.across, backward, x), slice, plan.slices, tile,
                    finish);
    }
  }
  return 0;
}

// ---- The filters' gradient. A tile is ROWS input channels, of which a group must have as many. ----

constexpr i64 BLOCK = 96;  // pixels whose gradients stay in the L1 cache

// The memory of the next block, asked for bit by bit during this one's `steps`.
struct Stream {
  const char* next;
  i64 pace;

  Stream(const float* begin, i64 floats, i64 steps)
      : next((const char*)begin), pace(least(divide_up(4 * floats, steps), 64)) {}
  INLINE void step() { __builtin_prefetch(next, 0, 2), next += pace; }
};

// Consecutive pixels of the result.
struct Block {
  i64 count;
  i64 top[BLOCK], left[BLOCK], window[BLOCK + 1], grad[BLOCK + 1];  // the last offsets are those of the next block
  const float* pixels[BLOCK];                                       // that one tap reads

  Block(const Problem& p, i64 first, i64 count) : count(count) {
    Cursor at(p.w.down.result_size, p.w.across.result_size, first);
    for (i64 k = 0; k <= count; k++, at.advance()) {
      const i64 y = p.w.down.origin(at.y), x = p.w.across.origin(at.x);
      if (k < count) top[k] = y, left[k] = x;
      window[k] = at.sample * p.image.sample + y * p.image.row + x * p.image.pixel, grad[k] = at.offset(p.result);
    }
  }

  void point_at(const Problem& p, i64 tap, const float* images, const float* zeros) {
    const i64 y = tap / p.w.across.taps * p.w.down.dilation, x = tap % p.w.across.taps * p.w.across.dilation;
    const u64 height = p.w.down.size, width = p.w.across.size;
    images += y * p.image.row + x * p.image.pixel;
    for (i64 k = 0, end = count; k < end; k++)
      pixels[k] = ((u64)(top[k] + y) < height) & ((u64)(left[k] + x) < width) ? images + window[k] : zeros;
  }
};

// The sums of a panel are laid out [input channel, tap, column]. The first `skipped` rows are another tile's.
template <int VECTORS>
__attribute__((noinline)) static void correlate_tile(Vectors<VECTORS>, const Block& block, i64 channel,
                                                     const float* grads, float* totals, i64 taps, int skipped,
                                                     bool adds, Stream (&streams)[2]) {
  vfloat sums[ROWS][VECTORS] = {};
  auto total = [&](int i, int j) INLINE { return totals + (i * taps * VECTORS + j) * LANES; };
  Stream first = streams[0], second = streams[1];
  for (i64 k = 0, end = block.count; k < end; k++, grads += VECTORS * LANES) {
    const float* pixel = block.pixels[k] + channel;
    first.step(), second.step();
    add_outer_product(sums, [&](int i) INLINE { return pixel[i]; }, grads);
  }
  streams[0] = first, streams[1] = second;
  for_tile<VECTORS>([&](int i, int j) INLINE {
    if (i >= skipped) store(total(i, j), adds ? load(total(i, j)) + sums[i][j] : sums[i][j]);
  });
}

// Adds up `sets` of sums for `count` elements of a vector of filters, and lays them out as torch does.
static void unpack_filters(const float* sums, i64 width, i64 sets, i64 set_size, float* filters, int lanes, i64 filter,
                           int count) {
  vfloat block[LANES] = {};
  for (i64 set = 0; set < sets; set++)
    unrolled<LANES>([&](int i) INLINE { block[i] += load(sums + set * set_size + least(i, count - 1) * width); });
  transpose(block);
  for (int i = 0; i < lanes; i++) store(filters + i * filter, block[i], count);
}

extern "C" i64 correlate(const Problem* given, const float* images, const float* grad, float* filters, float* scratch,
                         int threads) {
  const Problem p = *given;
  const Axis &down = p.w.down, &across = p.w.across;
  const i64 inputs = p.w.channels, taps = p.w.taps(), filter = inputs * taps, tiles = divide_up(inputs, ROWS);
  const i64 pixels = p.w.batch * down.result_size * across.result_size;
  const Plan plan(p.outputs, filter, p.groups, threads);
  // Slices of the pixels each need sums of their own. Slices of the filters each read all gradients.
  const bool by_pixels = pixels >= plan.slices * BLOCK && pixels > filter;
  const i64 sets = by_pixels ? plan.slices : 1, group_size = plan.vectors * LANES * filter,
            set_size = p.groups * group_size;
  const i64 own_size = BLOCK * MOST_VECTORS * LANES + divide_up(inputs, 16) * 16;
  if (!scratch) return sets * set_size + threads * own_size;

#pragma omp parallel num_threads(threads) firstprivate(p, plan)
  {
    float* packed = scratch + sets * set_size + omp_get_thread_num() * own_size;
    float* zeros = packed + BLOCK * MOST_VECTORS * LANES;
    __builtin_memset(zeros, 0, inputs * sizeof *zeros);
    const Share tasks(p.groups * plan.chunks * plan.slices);
    for (i64 task = tasks.begin; task < tasks.end; task++) {
      const i64 slice = task % plan.slices, group = task / plan.slices / plan.chunks;
      const Share chunk(plan.panels, task / plan.slices % plan.chunks, plan.chunks);
      const Share own_pixels = by_pixels ? Share(pixels, slice, plan.slices) : Share(pixels, 0, 1);
      const Share own_tiles = by_pixels ? Share(taps * tiles, 0, 1) : Share(taps * tiles, slice, plan.slices);
      float* sums = scratch + (by_pixels ? slice : 0) * set_size + group * group_size;
      const float *own_images = images + group * inputs, *own_grad = grad + group * p.outputs;
      const i64 size = even_block(own_pixels.end - own_pixels.begin, BLOCK, 1);
      const i64 steps = size * (chunk.end - chunk.begin) * (own_tiles.end - own_tiles.begin);
      for (i64 first = own_pixels.begin; steps && first < own_pixels.end; first += size) {
        Block block(p, first, least(own_pixels.end - first, size));
        const i64 end = block.count, lowest_row = (down.taps - 1) * down.dilation * p.image.row;
        Stream streams[] = {{own_images + block.window[end] + lowest_row, block.window[end] - block.window[0], steps},
                            {own_grad + block.grad[end], block.grad[end] - block.grad[0], steps}};
        for (i64 panel = chunk.begin; panel < chunk.end; panel++) {
          const i64 column = plan.column(panel), width = plan.column(panel + 1) - column;
          for (i64 j = 0; j < width; j += LANES)
            for (i64 k = 0, lanes = lanes_of(p.outputs - column - j); k < end; k++)
              store(packed + k * width + j, load(own_grad + block.grad[k] + column + j, lanes));
          for (i64 index = own_tiles.begin, tap = index / tiles, tile = index % tiles; index < own_tiles.end; index++) {
            if (!tile || index == own_tiles.begin) block.point_at(p, tap, own_images, zeros);
            const i64 channel = least(tile * ROWS, inputs - ROWS);
            float* totals = sums + column * filter + (channel * taps + tap) * width;
            with_vectors(width, [&](auto vectors) INLINE {
              correlate_tile(vectors, block, channel, packed, totals, taps, tile * ROWS - channel,
                             first > own_pixels.begin, streams);
            });
            if (++tile == tiles) tile = 0, tap++;
          }
        }
      }
    }
#pragma omp barrier
    const i64 pieces = divide_up(filter, LANES);
    const Share own(p.groups * plan.panels * pieces);
    Cursor at(plan.panels, pieces, own.begin);
    for (i64 index = own.begin, column = 0, width = 0; index < own.end; index++, at.advance()) {
      if (index == own.begin || !at.x) column = plan.column(at.y), width = plan.column(at.y + 1) - column;
      const i64 group = at.sample, k = at.x * LANES;
      for (i64 j = 0; j < width; j += LANES)
        unpack_filters(scratch + group * group_size + column * filter + k * width + j, width, sets, set_size,
                       filters + (group * p.outputs + column + j) * filter + k, lanes_of(p.outputs - column - j),
                       filter, lanes_of(filter - k));
    }
  }
  return 0;
}
