// Convolutions of channels-last images with one filter for each channel. A block of pixels of one row is summed in
// registers, so that each load serves all the taps that read it. Define ELEMENT, the type of the images, and the TAPS
// and STRIDE along a row. A dilation along the row needs a stride of 1: the pixels of a block are then that far apart.
#include "unrolled.h"
#include "images.h"
using namespace simd;

using Element = ELEMENT;

constexpr int MOST_ROWS = 64;                              // of a filter
constexpr int BLOCK = (8 + STRIDE - 1) / STRIDE * STRIDE;  // pixels

// Where a block writes and reads along its row. Backward's blocks start where a window does.
template <bool BACKWARD>
struct Block {
  static constexpr int BEHIND = (TAPS - 1) / STRIDE;  // earlier windows that reach into it
  static constexpr int COLUMNS = BACKWARD ? BLOCK / STRIDE + BEHIND : (BLOCK - 1) * STRIDE + TAPS;  // that it reads

  i64 first, source;
  int written = 0;  // a bit for each pixel that is inside the row
  u64 read = 0;     // and for each column

  static i64 width(const Axis& axis) { return BACKWARD ? axis.size : axis.result_size; }
  static i64 lead(const Axis& axis) { return BACKWARD ? axis.padding % STRIDE : 0; }
  static i64 in_a_row(const Axis& axis) {
    return (width(axis) + lead(axis) + BLOCK * axis.dilation - 1) / (BLOCK * axis.dilation) * axis.dilation;
  }

  Block(const Axis& axis, i64 index) {
    const i64 gap = axis.dilation;
    first = (gap == 1 ? index * BLOCK : index / gap * gap * BLOCK + index % gap) - lead(axis);
    source = BACKWARD ? (first + axis.padding) / STRIDE - BEHIND * gap : axis.origin(first);
    for (int i = 0; i < BLOCK; i++) written |= ((u64)(first + i * gap) < (u64)width(axis)) << i;
    for (int j = 0; j < COLUMNS; j++) read |= (u64)((u64)(source + j * gap) < (u64)Block<!BACKWARD>::width(axis)) << j;
  }

  // visit(pixel, tap, value) for each product that one row gives.
  template <class Visit>
  INLINE void for_terms(const Element* row, i64 step, int lanes, Visit visit) const {
    u64 inside = read;
    asm("" : "+r"(inside), "+r"(row));  // or each test and address would be hoisted into memory of its own
    unrolled<COLUMNS>([&](int j) INLINE {
      if (__builtin_expect(inside >> j & 1, 1)) {
        vfloat value = in_register(load(row, lanes));
        unrolled<BLOCK>([&](int i) INLINE {
          int t = BACKWARD ? i - (j - BEHIND) * STRIDE : j - i * STRIDE;
          if (t >= 0 && t < TAPS) visit(i, t, value);
        });
      }
      row += step;
    });
  }
};

// The rows that one row of the result reads, and the row of the filter for each.
struct Rows {
  int count = 0;
  int source[MOST_ROWS], tap[MOST_ROWS];

  void find(const Axis& axis, i64 y, bool backward) {
    count = 0;
    for (int t = 0; t < axis.taps; t++) {
      int origin = y + axis.padding - t * axis.dilation, stride = axis.stride;
      int from = backward ? origin / stride : axis.origin(y) + t * axis.dilation;
      if (backward ? origin >= 0 && from * stride == origin && from < axis.result_size : axis.holds(from))
        source[count] = from, tap[count++] = t;
    }
  }
};

// visit(cursor, rows, block) for the calling thread's blocks.
template <bool BACKWARD, class Visit>
SIMD_INLINE void for_blocks(const Windows& w, Visit visit) {
  const i64 height = Block<BACKWARD>::width(w.down), across = Block<BACKWARD>::in_a_row(w.across);
  const Share own(w.batch * height * across);
  Cursor at(height, across, own.begin);
  Rows rows;
  for (i64 index = own.begin; index < own.end; index++, at.advance()) {
    if (index == own.begin || !at.x) rows.find(w.down, at.y, BACKWARD);
    visit(at, rows, Block<BACKWARD>(w.across, at.x));
  }
}

// Where masks cost nothing, one copy of `visit` halves the time to compile.
template <class Visit>
SIMD_INLINE void for_channels(i64 count, Visit visit) {
  if constexpr (LANES < 16) for_vectors(count, visit);
  else
    for (i64 c = 0; c < count; c += LANES) visit(c, count - c < LANES ? count - c : LANES);
}

// Asks for the next `count` vectors of a stream that the kernel reads out of order.
SIMD_INLINE void prefetch(const Element*& next, int count) {
#pragma GCC unroll 16
  for (int i = 0; i < count * LANES; i += 64 / sizeof(Element)) __builtin_prefetch(next + i, 0, 2);
  next += count * LANES;
}

// Filters are rearranged as [vector of channels, tap, lane].
SIMD_INLINE i64 place_of(i64 channel, i64 taps) { return channel / LANES * LANES * taps + channel % LANES; }

template <bool BACKWARD>
static void convolve_blocks(const Windows w, const Element* from, const float* filters, const float* bias,
                            Element* to) {
  const i64 channels = w.channels, step = w.across.dilation * channels, taps = w.taps();
  const i64 from_row = Block<!BACKWARD>::width(w.across) * channels, from_height = Block<!BACKWARD>::width(w.down);
  const i64 to_row = Block<BACKWARD>::width(w.across) * channels;
  for_blocks<BACKWARD>(w, [&](const Cursor& at, const Rows& rows, const Block<BACKWARD> block) INLINE {
    const Element* corner = from + at.sample * from_height * from_row + block.source * channels;
    Element* pixels = to + (at.sample * at.height + at.y) * to_row + block.first * channels;
    const i64 newest = rows.count ? rows.source[BACKWARD ? 0 : rows.count - 1] : 0;
    const Element *below = corner + (newest + 1) * from_row, *further = below + from_row,
                  *ahead = pixels + BLOCK * step;
    for_channels(channels, [&](i64 c, int lanes) INLINE {
      prefetch(below, BACKWARD ? BLOCK / STRIDE : BLOCK * STRIDE), prefetch(ahead, BLOCK);
      if (!BACKWARD && STRIDE > 1) prefetch(further, BLOCK * STRIDE);
      vfloat sums[BLOCK], start = bias ? load(bias + c, lanes) : vfloat{};
      unrolled<BLOCK>([&](int i) INLINE { sums[i] = start; });
      for (int r = 0; r < rows.count; r++) {
        vfloat weights[TAPS];
        unrolled<TAPS>([&](int t) INLINE { weights[t] = load(filters + c * taps + (rows.tap[r] * TAPS + t) * LANES); });
        block.for_terms(corner + rows.source[r] * from_row + c, step, lanes,
                        [&](int i, int t, vfloat value) INLINE { sums[i] += value * weights[t]; });
      }
      unrolled<BLOCK>([&](int i) INLINE {
        if (block.written >> i & 1) store(pixels + i * step + c, sums[i], lanes);
      });
    });
  });
}

// Forward, from the image to the result; `backward`, from the result's gradient to the image's. `scratch` holds a set
// of filters, with the channels rounded up to whole vectors.
extern "C" void convolve(const Windows* given, bool backward, const Element* from, const float* filters,
                         const float* bias, Element* to, float* scratch, int threads) {
  const Windows w = *given;
#pragma omp parallel num_threads(threads)
  {
#pragma omp for schedule(static)
    for (i64 c = 0; c < (w.channels + LANES - 1) / LANES * LANES; c++)
      for (i64 t = 0; t < w.taps(); t++)
        scratch[place_of(c, w.taps()) + t * LANES] = c < w.channels ? filters[c * w.taps() + t] : 0;
    (backward ? convolve_blocks<true> : convolve_blocks<false>)(w, from, scratch, bias, to);
  }
}

static void correlate_blocks(const Windows w, const Element* images, const Element* grad, float* totals) {
  const i64 channels = w.channels, step = w.across.dilation * channels, taps = w.taps();
  const i64 row = w.across.size * channels;
  for_blocks<false>(w, [&](const Cursor& at, const Rows& rows, const Block<false> block) INLINE {
    const Element* corner = images + at.sample * w.image_size() + block.source * channels;
    const Element* pixels = grad + ((at.sample * at.height + at.y) * w.across.result_size + block.first) * channels;
    const i64 newest = rows.count ? rows.source[rows.count - 1] : 0;
    const Element *below = corner + (newest + 1) * row, *further = below + row, *ahead = pixels + BLOCK * step;
    for_channels(channels, [&](i64 c, int lanes) INLINE {
      prefetch(below, BLOCK * STRIDE), prefetch(ahead, BLOCK);
      if (STRIDE > 1) prefetch(further, BLOCK * STRIDE);
      vfloat g[BLOCK];
      unrolled<BLOCK>([&](int i)
                          INLINE { g[i] = block.written >> i & 1 ? load(pixels + i * step + c, lanes) : vfloat{}; });
      for (int r = 0; r < rows.count; r++) {
        vfloat sums[TAPS] = {};
        block.for_terms(corner + rows.source[r] * row + c, step, lanes,
                        [&](int i, int t, vfloat value) INLINE { sums[t] += value * g[i]; });
        float* total = totals + c * taps + rows.tap[r] * TAPS * LANES;
        unrolled<TAPS>([&](int t) INLINE { store(total + t * LANES, load(total + t * LANES) + sums[t]); });
      }
    });
  });
}

// The filters' gradient. `scratch` holds a set for each thread.
extern "C" void correlate(const Windows* given, const Element* images, const Element* grad, float* filters,
                          float* scratch, int threads) {
  const Windows w = *given;
  const i64 taps = w.taps(), set = (w.channels + LANES - 1) / LANES * LANES * taps;
#pragma omp parallel num_threads(threads)
  {
    float* own = scratch + omp_get_thread_num() * set;
    __builtin_memset(own, 0, set * sizeof *own);
    correlate_blocks(w, images, grad, own);
    const int team = omp_get_num_threads();
#pragma omp barrier
#pragma omp for schedule(static) nowait
    for (i64 c = 0; c < w.channels; c += LANES)
      for (i64 t = 0; t < taps; t++) {
        vfloat total = {};
        for (int thread = 0; thread < team; thread++) total += load(scratch + thread * set + c * taps + t * LANES);
        for (int lane = 0; lane < LANES && c + lane < w.channels; lane++) filters[(c + lane) * taps + t] = total[lane];
      }
  }
}
