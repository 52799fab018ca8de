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
};

// visit(first element, lanes). Whole vectors are apart, because a masked store is slow to reach a later load.
template <class Visit>
SIMD_INLINE void for_vectors(simd::i64 count, Visit visit) {
  simd::i64 at = 0;
  for (; at + simd::LANES <= count; at += simd::LANES) visit(at, simd::LANES);
  if (at < count) visit(at, count - at);
}
