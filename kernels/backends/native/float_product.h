// A product of small float matrices, whose sums run in one order however many rows there are.
#pragma once

#include "backends/native/simd.h"

namespace jaxq {
namespace {

// Six rows by two vectors of sums, and their operands, fill AVX2's registers.
constexpr int kRegisterRows = 6;

struct FloatRows {
  float* data;
  int64_t stride;
};

JAXQ_INLINE void store_floats(float* address, F32 values) { std::memcpy(address, &values, sizeof values); }

// `c = a b`, or `c += a b`, where `b` is `[depth, columns]`. The columns are whole pairs of vectors.
// Each sum runs in the order of the depth. AVX-512 has registers for twice the rows.
template <int kRows = kIsAvx512 ? 2 * kRegisterRows : kRegisterRows>
void multiply_floats(const float* a, int64_t a_stride, int rows, const float* b, int64_t depth, int64_t columns,
                     FloatRows c, bool adds) {
  for (; rows >= kRows; rows -= kRows, a += kRows * a_stride, c.data += kRows * c.stride) {
    for (int64_t column = 0; column < columns; column += 2 * kLanes) {
      F32 left[kRows], right[kRows];
#pragma GCC unroll 12
      for (int row = 0; row < kRows; ++row) {
        left[row] = adds ? load<F32>(c.data + row * c.stride + column) : F32{};
        right[row] = adds ? load<F32>(c.data + row * c.stride + column + kLanes) : F32{};
      }
#pragma GCC unroll 4
      for (int64_t i = 0; i < depth; ++i) {
        const F32 b_left = load<F32>(b + i * columns + column);
        const F32 b_right = load<F32>(b + i * columns + column + kLanes);
#pragma GCC unroll 12
        for (int row = 0; row < kRows; ++row) {
          const F32 factor = splat(a[row * a_stride + i]);
          left[row] = multiply_add(factor, b_left, left[row]);
          right[row] = multiply_add(factor, b_right, right[row]);
        }
      }
#pragma GCC unroll 12
      for (int row = 0; row < kRows; ++row) {
        store_floats(c.data + row * c.stride + column, left[row]);
        store_floats(c.data + row * c.stride + column + kLanes, right[row]);
      }
    }
  }
  if constexpr (kRows > 1) {
    if (rows > 0) multiply_floats<kRows - 1>(a, a_stride, rows, b, depth, columns, c, adds);
  }
}

}  // namespace
}  // namespace jaxq
