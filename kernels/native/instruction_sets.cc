#include "instruction_sets.h"

int jaxq_instruction_sets() {
#ifdef __x86_64__
  // Every CPU with AVX2 also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return __builtin_cpu_supports("avx512bw") ? 3 : 2;
  }
#endif
  return 1;
}

int jaxq_has_vnni() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512vnni") != 0;
#else
  return 0;
#endif
}

int jaxq_has_bfloat16() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512bf16") != 0;
#else
  return 0;
#endif
}
