// An array of floats of any width, as parameters are kept in the type that their file has.
#pragma once

#include <cstdint>

namespace jaxq {

enum class FloatType { kFloat32, kBfloat16, kFloat16 };

// `values` is null if there is no such array.
struct Floats {
  const void* values = nullptr;
  FloatType type = FloatType::kFloat32;
};

// RMSNorm, whose gain is `offset + weight`.
struct Norm {
  Floats weight;
  float epsilon, offset;
};

}  // namespace jaxq
