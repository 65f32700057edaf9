#include "instruction_sets.h"

#if defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

int jaxq_instruction_sets() {
#ifdef __x86_64__
  // Every CPU with AVX2 also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return __builtin_cpu_supports("avx512bw") ? 3 : 2;
  }
#elif defined(__aarch64__)
  if (jaxq_has_byte_dots()) return 2;
#endif
  return 1;
}

int jaxq_has_byte_dots() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("avx512vnni") != 0;
#elif defined(__aarch64__) && defined(__APPLE__)
  static const bool has_them = [] {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname("hw.optional.arm.FEAT_DotProd", &value, &size, nullptr, 0) == 0 && value;
  }();
  return has_them;
#elif defined(__aarch64__) && defined(__linux__)
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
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
