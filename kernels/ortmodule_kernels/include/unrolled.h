// For kernels that unroll their hot loops themselves. Include it first: what -O3 would add only takes time to compile.
#pragma once

#if __GNUC__ >= 12 && !defined(__clang__)  // older ones would forget the command line's other flags
#pragma GCC optimize("O2", "no-tree-vectorize", "no-unswitch-loops", "no-peel-loops", "no-split-loops")
#endif

#include "simd.h"

// visit(0), ..., visit(COUNT - 1) with no loop, so that arrays which they index stay in registers.
template <int COUNT, class Visit>
SIMD_INLINE void unrolled(Visit visit) {
#pragma GCC unroll 64
  for (int i = 0; i < COUNT; i++) visit(i);
}
