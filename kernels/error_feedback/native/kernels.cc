// Rounding with error feedback. A vector's lanes are rows.

#include "backends/native/simd.h"
#include "kernel.h"

namespace jaxq::feedback {
namespace {

JAXQ_INLINE F32 load_lanes(const float* values, int64_t count) {
  if (count == kLanes) return load<F32>(values);
  F32 vector{};
  std::memcpy(&vector, values, count * sizeof(float));
  return vector;
}

// A float of this size has no fraction, so adding it rounds to the nearest integer, and ties to even.
constexpr float kRounder = 1.5f * (1 << 23);

JAXQ_INLINE F32 nearest(F32 units, F32 lowest, F32 highest) {
  return (minimum(units > lowest ? units : lowest, highest) + kRounder) - kRounder;
}

void round_rows(const Operands& in, int64_t first, F32* scratch) {
  const int64_t columns = in.columns, count = smaller<int64_t>(kLanes, in.rows - first);
  F32 *const original = scratch, *const wanted = original + columns, *const best_errors = wanted + columns;
  F32* const errors = best_errors + columns;
  for (int64_t j = 0; j < columns; ++j) {
    original[j] = load_lanes(in.original + j * in.rows + first, count);
    wanted[j] = load_lanes(in.wanted + j * in.rows + first, count);
  }
  const F32 lowest = splat(in.lowest), highest = splat(in.highest);
  F32 least{};
  I32 best{};
  for (int64_t start = 0; start < in.grids; start += kGridsAtOnce) {
    F32 scales[kGridsAtOnce], divisors[kGridsAtOnce], biases[kGridsAtOnce], losses[kGridsAtOnce] = {};
    for (int g = 0; g < kGridsAtOnce; ++g) {
      const int64_t at = smaller(start + g, in.grids - 1) * in.rows + first;
      scales[g] = load_lanes(in.scales + at, count);
      biases[g] = load_lanes(in.biases + at, count);
      divisors[g] = scales[g] == 0 ? splat(1.f) : scales[g];
    }
    for (int64_t j = 0; j < columns; ++j) {
      F32 carried[kGridsAtOnce] = {};
      for (int64_t k = 0; k < j; ++k) {
        const F32 share = splat(in.inner[j * columns + k]);
        JAXQ_UNROLL
        for (int g = 0; g < kGridsAtOnce; ++g) carried[g] = multiply_add(share, errors[k * kGridsAtOnce + g], carried[g]);
      }
      JAXQ_UNROLL
      for (int g = 0; g < kGridsAtOnce; ++g) {
        const F32 aim = wanted[j] + carried[g];
        const F32 value = nearest((aim - biases[g]) / divisors[g], lowest, highest) * scales[g] + biases[g];
        const F32 miss = (aim - value) * in.pivots[j];
        losses[g] += miss * miss;
        errors[j * kGridsAtOnce + g] = original[j] - value;
      }
    }
    for (int g = 0; g < kGridsAtOnce && start + g < in.grids; ++g) {
      const I32 is_better = start + g == 0 ? ~I32{} : losses[g] < least;
      least = is_better ? losses[g] : least;
      best = is_better ? int32_t(start + g) + I32{} : best;
      for (int64_t j = 0; j < columns; ++j) best_errors[j] = is_better ? errors[j * kGridsAtOnce + g] : best_errors[j];
    }
  }
  std::memcpy(in.best + first, &best, count * sizeof(int32_t));
  for (int64_t j = 0; j < columns; ++j) std::memcpy(in.errors + j * in.rows + first, best_errors + j, count * sizeof(float));
}

}  // namespace

void JAXQ_KERNEL(const Operands& in, float* scratch) {
  for (int64_t first = 0; first < in.rows; first += kLanes) round_rows(in, first, reinterpret_cast<F32*>(scratch));
}

}  // namespace jaxq::feedback
