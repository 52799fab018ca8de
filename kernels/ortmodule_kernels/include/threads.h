// The two OpenMP functions that kernels call. Apple's compiler has no <omp.h>.
#pragma once

extern "C" int omp_get_thread_num();
extern "C" int omp_get_num_threads();
