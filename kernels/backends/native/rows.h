// Vector by vector along a row of any length, and RMSNorm of one. An element's arithmetic is the same wherever
// it lies.
#pragma once

#include "backends/native/floats.h"
#include "backends/native/softmax.h"

namespace jaxq {
namespace {

// Calls `visit(first, count)` for each vector. All but the last have a constant `count`.
template <typename Visit>
JAXQ_INLINE void for_each_vector(int64_t length, Visit visit) {
  int64_t first = 0;
  for (; first + kLanes <= length; first += kLanes) visit(first, kLanes);
  if (first < length) visit(first, int(length - first));
}

// `count` floats, and then zeros.
JAXQ_INLINE F32 load_some(const float* values, int count) {
  F32 vector{};
  std::memcpy(&vector, values, count * sizeof(float));
  return vector;
}

JAXQ_INLINE F32 load_some(const Floats& floats, int64_t first, int count) {
  if (floats.type == FloatType::kFloat32) return load_some(static_cast<const float*>(floats.values) + first, count);
  uint16_t halves[kLanes] = {};
  std::memcpy(halves, static_cast<const uint16_t*>(floats.values) + first, count * sizeof(uint16_t));
  return floats.type == FloatType::kFloat16 ? load_float16(halves) : F32(load_uint16(halves) << 16);
}

JAXQ_INLINE void store_some(float* values, F32 vector, int count) {
  std::memcpy(values, &vector, count * sizeof(float));
}

inline void normalize(const Norm& norm, const float* x, int64_t length, float* normed) {
  F32 squares{};
  for_each_vector(length, [&](int64_t first, int count) __attribute__((always_inline)) {
    const F32 values = load_some(x + first, count);
    squares = multiply_add(values, values, squares);
  });
  const float mean = across_lanes(squares, [](auto a, auto b) { return a + b; }) / length;
  const float factor = 1 / __builtin_sqrtf(mean + norm.epsilon);
  for_each_vector(length, [&](int64_t first, int count) __attribute__((always_inline)) {
    const F32 gains = norm.offset + load_some(norm.weight, first, count);
    store_some(normed + first, load_some(x + first, count) * factor * gains, count);
  });
}

}  // namespace
}  // namespace jaxq
