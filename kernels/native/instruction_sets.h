#pragma once

// How many of `INSTRUCTION_SETS` in `__init__.py` this CPU runs. Each includes those before it.
extern "C" __attribute__((visibility("default"))) int jaxq_instruction_sets();

// Whether its AVX-512 has dot products of bytes, which the first generation's lacks.
extern "C" __attribute__((visibility("default"))) int jaxq_has_vnni();

// And of bfloat16.
extern "C" __attribute__((visibility("default"))) int jaxq_has_bfloat16();

// What the build makes of a `kernels.cc`, in the same order.
#ifdef __x86_64__
#define JAXQ_KERNELS portable_kernel, avx2_kernel, avx512_kernel
#else
#define JAXQ_KERNELS portable_kernel
#endif
