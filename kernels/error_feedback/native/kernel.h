// What the entry point and the kernels share.
#pragma once

#include <cstdint>

#include "backends/native/instruction_sets.h"

namespace jaxq::feedback {

// A column waits for the one before it, so several grids go side by side.
constexpr int kGridsAtOnce = 8;
constexpr int kMostLanes = 16;

// As `ColumnGroup` in `__init__.py`.
struct Operands {
  const float *original, *wanted, *inner, *pivots, *scales, *biases;
  int32_t* best;
  float* errors;
  int64_t columns, rows, grids;
  float lowest, highest;
};

// For each column: its errors on the grids in hand, its best so far, `original` and `wanted`.
static constexpr int64_t scratch_words(int64_t columns) { return columns * (kGridsAtOnce + 3) * kMostLanes; }

// `kernels.cc`, compiled once for each instruction set.
using Kernel = void(const Operands& operands, float* scratch);
Kernel JAXQ_KERNELS;

}  // namespace jaxq::feedback
