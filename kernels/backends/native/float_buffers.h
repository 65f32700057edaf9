// Reads XLA's buffers as `Floats`.
#pragma once

#include <optional>

#include "floats.h"
#include "xla/ffi/api/ffi.h"

namespace jaxq {

// An empty buffer stands for no array. Nothing if it has another size than `count`, or another type.
inline std::optional<Floats> read_floats(const xla::ffi::AnyBuffer& buffer, int64_t count) {
  if (buffer.element_count() == 0) return Floats{};
  if (int64_t(buffer.element_count()) != count) return {};
  switch (buffer.element_type()) {
    case xla::ffi::F32: return Floats{buffer.untyped_data(), FloatType::kFloat32};
    case xla::ffi::BF16: return Floats{buffer.untyped_data(), FloatType::kBfloat16};
    case xla::ffi::F16: return Floats{buffer.untyped_data(), FloatType::kFloat16};
    default: return {};
  }
}

}  // namespace jaxq
