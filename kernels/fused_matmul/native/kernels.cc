// The prologue and the epilogue. The build compiles this once for each instruction set, and names it JAXQ_KERNEL.

#include "backends/native/rows.h"
#include "kernel.h"

namespace jaxq::fused {
namespace {

JAXQ_INLINE F32 sigmoid(F32 x) {
  const F32 small = exponential(F32(U32(x) | 0x80000000));
  return (x < 0.f ? small : splat(1.f)) / (1.f + small);
}

// GELU's `(1 + tanh(z)) / 2` is the sigmoid of `2 z`.
JAXQ_INLINE F32 activated(Gating gating, F32 x) {
  return x * sigmoid(gating == Gating::kSilu ? x : 1.5957691216f * (x + 0.044715f * (x * x * x)));
}

void finish(const Epilogue& epilogue, const Finished& finished) {
  for (int64_t i = 0; i < finished.count; ++i) {
    float* const products = finished.products[i] + finished.first_row;
    for_each_vector(finished.rows, [&](int64_t first, int count) __attribute__((always_inline)) {
      const auto sum = [&](const float* values, const Addend& addend) __attribute__((always_inline)) {
        const F32 vector = load_some(values + first, count);
        const int64_t index = finished.tokens[i] * addend.stride + finished.first_row + first;
        return addend.floats.values ? vector + load_some(addend.floats, index, count) : vector;
      };
      F32 result = sum(products, epilogue.addends[0]);
      if (epilogue.gating != Gating::kNone) {
        result = activated(epilogue.gating, result) * sum(finished.partners[i], epilogue.addends[1]);
      }
      store_some(products + first, result, count);
    });
  }
}

}  // namespace

Kernel JAXQ_KERNEL() { return {normalize, finish}; }

}  // namespace jaxq::fused
