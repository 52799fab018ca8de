// The two OpenMP functions that kernels call. Apple's compiler has no <omp.h>.
//
// A parallel region takes one thread or all of torch's, however few tasks it has. For a team of any other size, GNU
// OpenMP ends the spare threads, and starts new ones for the next region.
#pragma once

extern "C" int omp_get_thread_num();
extern "C" int omp_get_num_threads();
