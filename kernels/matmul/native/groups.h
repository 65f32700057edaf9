// A tile's scales, in any of their stored forms, as a slope and an intercept for each group.
#pragma once

#include "tile.h"

namespace jaxq {
namespace {

// XLA's threads flush subnormal floats to zero, so none may arise on the way.
JAXQ_INLINE F32 from_e4m3(I32 bytes) {
  const F32 if_normal = F32(((bytes & 0x7F) << 20) + ((127 - 7) << 23));
  // With an exponent of zero the implied one is absent, and the rest counts double. Only then is this less.
  const F32 if_subnormal = multiply_add(if_normal, splat(2.0f), splat(-0x1p-6f));
  return F32(U32(minimum(if_normal, if_subnormal)) | (U32(bytes) & 0x80000000));
}

template <typename T, int kVectors, typename Widen>
JAXQ_INLINE void widen_all(const Factors& factors, int64_t index, F32 (&wide)[kVectors], Widen widen) {
  const T* first = static_cast<const T*>(factors.values) + index;
  JAXQ_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
    if (vector * kLanes * sizeof(T) % kLineBytes == 0) prefetch(first + vector * kLanes, kPrefetchBytes / 4);
    wide[vector] = widen(first + vector * kLanes);
  }
}

template <int kVectors>
JAXQ_INLINE void load_floats(const Factors& factors, int64_t index, F32 (&wide)[kVectors]) {
  if (factors.type == FactorType::kFloat16) {
    widen_all<uint16_t>(factors, index, wide, [](auto* values) { return load_float16(values); });
  } else if (factors.type == FactorType::kFloat32) {
    widen_all<float>(factors, index, wide, [](auto* values) { return load<F32>(values); });
  } else {
    widen_all<uint16_t>(factors, index, wide, [](auto* values) { return F32(load_uint16(values) << 16); });
  }
}

// The lower of two levels.
template <int kVectors>
JAXQ_INLINE void load_bytes(const Factors& factors, int64_t index, F32 (&wide)[kVectors]) {
  if (factors.type == FactorType::kInt8) {
    widen_all<int8_t>(factors, index, wide, [](auto* values) { return to_float(load_int8(values)); });
  } else if (factors.type == FactorType::kE8m0) {
    widen_all<int8_t>(factors, index, wide,
                      [](auto* values) { return F32((load_int8(values) & 0xFF) << 23); });
  } else {
    widen_all<int8_t>(factors, index, wide, [](auto* values) { return from_e4m3(load_int8(values)); });
  }
}

// One group of a tile's rows, each lane a row. A code that is read as `n` stands for `n * slope + intercept`.
template <int kTileRows>
struct Affine {
  F32 slopes[kTileRows / kLanes], intercepts[kTileRows / kLanes];
};

// Walks along a tile's columns, keeping track of the groups without dividing. Tall tiles have one level of
// scale and no zeros.
template <int kTileRows>
class Groups {
 public:
  // Codes are counted from `origin`.
  Groups(const Weight& weight, int64_t tile, float origin = 0)
      : weight_(weight),
        step_(weight.step),
        level_at_origin_(origin * weight.step - weight.offset),
        index_((tile * weight.groups - 1) * kTileRows),
        super_index_((tile * weight.super_groups - 1) * kTileRows) {}

  // Passes over the groups before this column. Only at the start.
  void skip_to(int64_t column) {
    const int64_t groups = column / weight_.group_size, super_groups = column / weight_.super_group_size;
    index_ += groups * kTileRows;
    end_ = groups * weight_.group_size;
    super_index_ += super_groups * kTileRows;
    super_end_ = super_groups * weight_.super_group_size;
  }

  // Columns must come in order and skip no group. Padding belongs to the last group.
  JAXQ_INLINE_IF_SHORT Affine<kTileRows> at(int64_t column) {
    if (column >= end_ && column < weight_.columns) {
      end_ += weight_.group_size;
      index_ += kTileRows;
    }
    return kIsShort && weight_.super_scales.values ? of_two_levels(column) : of_one_level();
  }

 private:
  static constexpr int kVectors = kTileRows / kLanes;
  static constexpr bool kIsShort = kTileRows == kShortTileRows;

  JAXQ_INLINE Affine<kTileRows> of_scales(const F32 (&scales)[kVectors]) const {
    Affine<kTileRows> affine;
    JAXQ_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
      affine.slopes[vector] = scales[vector] * step_;
      affine.intercepts[vector] = scales[vector] * level_at_origin_;
    }
    return affine;
  }

  JAXQ_INLINE Affine<kTileRows> of_one_level() const {
    F32 scales[kVectors], values[kVectors];
    load_floats(weight_.scales, index_, scales);
    Affine<kTileRows> affine = of_scales(scales);
    if (weight_.biases.values) {
      load_floats(weight_.biases, index_, values);
      JAXQ_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
        affine.intercepts[vector] += values[vector];
      }
    } else if (kIsShort && weight_.zeros.values) {
      widen_all<int8_t>(weight_.zeros, index_, values,
                        [](auto* zeros) { return to_float(load_int8(zeros) & 0xFF); });
      JAXQ_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
        affine.intercepts[vector] = (level_at_origin_ - values[vector]) * scales[vector];
      }
    }
    return affine;
  }

  JAXQ_INLINE Affine<kTileRows> of_two_levels(int64_t column) {
    if (column >= super_end_ && column < weight_.columns) {
      super_end_ += weight_.super_group_size;
      super_index_ += kTileRows;
      load_floats(weight_.super_scales, super_index_, super_scales_);
      if (weight_.biases.values) load_floats(weight_.super_biases, super_index_, super_biases_);
    }
    F32 values[kVectors];
    load_bytes(weight_.scales, index_, values);
    JAXQ_UNROLL for (int vector = 0; vector < kVectors; ++vector) values[vector] *= super_scales_[vector];
    Affine<kTileRows> affine = of_scales(values);
    if (weight_.biases.values) {
      widen_all<int8_t>(weight_.biases, index_, values,
                        [](auto* biases) { return to_float(load_int8(biases)); });
      JAXQ_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
        affine.intercepts[vector] =
            multiply_add(values[vector], super_biases_[vector], affine.intercepts[vector]);
      }
    }
    return affine;
  }

  F32 super_scales_[kVectors] = {}, super_biases_[kVectors] = {};
  const Weight& weight_;
  const float step_, level_at_origin_;
  int64_t index_, super_index_, end_ = 0, super_end_ = 0;
};

}  // namespace
}  // namespace jaxq
