// What the kernels on channels-last images share: windows that slide over them, and the loop over channels.
#pragma once
#include "simd.h"
#include "threads.h"

struct Axis {
  simd::i64 size, result_size, taps, stride, padding, dilation;

  bool holds(simd::i64 position) const { return position >= 0 && position < size; }
  simd::i64 origin(simd::i64 result) const { return result * stride - padding; }
};

struct Windows {
  simd::i64 batch, channels;
  Axis down, across;

  simd::i64 image_size() const { return down.size * across.size * channels; }
  simd::i64 taps() const { return down.taps * across.taps; }
};

// Of images whose pixels need not be adjacent, such as a slice of channels.
struct Strides {
  simd::i64 sample, row, pixel;
};

// Counts through the pixels of a batch, dividing only at the start.
struct Cursor {
  simd::i64 height, width, sample, y, x;

  Cursor(simd::i64 height, simd::i64 width, simd::i64 pixel)
      : height(height), width(width), sample(pixel / width / height), y(pixel / width % height), x(pixel % width) {}
  void advance() {
    if (++x < width) return;
    if (x = 0; ++y == height) y = 0, sample++;
  }
  simd::i64 offset(const Strides& strides) const {
    return sample * strides.sample + y * strides.row + x * strides.pixel;
  }
};

// One of `parts` even shares of `count` things, by default the calling thread's.
struct Share {
  simd::i64 begin, end;

  Share(simd::i64 count, simd::i64 part, simd::i64 parts)
      : begin(count * part / parts), end(count * (part + 1) / parts) {}
  explicit Share(simd::i64 count) : Share(count, omp_get_thread_num(), omp_get_num_threads()) {}
};

// visit(first element, lanes). Whole vectors are apart, because a masked store is slow to reach a later load.
template <class Visit>
SIMD_INLINE void for_vectors(simd::i64 count, Visit visit) {
  simd::i64 at = 0;
  for (; at + simd::LANES <= count; at += simd::LANES) visit(at, simd::LANES);
  if (at < count) visit(at, count - at);
}
