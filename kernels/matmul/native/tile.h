// Reading one tile of a weight, and writing its products.
#pragma once

#include "kernel.h"
#include "native/simd.h"

namespace jaxq {
namespace {

// A line is read as this many vectors.
constexpr int kParts = kLineBytes / kVectorBytes;

// The hardware's prefetchers stop at the end of each page.
constexpr int kPrefetchBytes = 4096;

JAXQ_INLINE void prefetch(const void* address, int bytes_ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + bytes_ahead), 0, 2);
}

JAXQ_INLINE void prefetch_lines(const uint8_t* lines, int count) {
  JAXQ_UNROLL for (int line = 0; line < count; ++line) prefetch(lines, kPrefetchBytes + line * kLineBytes);
}

template <typename T, int kVectors, typename Widen>
JAXQ_INLINE void widen_all(const void* values, int64_t index, F32 (&wide)[kVectors], Widen widen) {
  const T* first = static_cast<const T*>(values) + index;
  JAXQ_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
    if (vector * kLanes * sizeof(T) % kLineBytes == 0) prefetch(first + vector * kLanes, kPrefetchBytes / 4);
    wide[vector] = widen(first + vector * kLanes);
  }
}

template <int kVectors>
JAXQ_INLINE void load_factors(const Factors& factors, int64_t index, F32 (&wide)[kVectors]) {
  if (factors.type == FactorType::kFloat16) {
    widen_all<uint16_t>(factors.values, index, wide, [](auto* values) { return load_float16(values); });
  } else if (factors.type == FactorType::kFloat32) {
    widen_all<float>(factors.values, index, wide, [](auto* values) { return load<F32>(values); });
  } else if (factors.type == FactorType::kBfloat16) {
    widen_all<uint16_t>(factors.values, index, wide, [](auto* values) { return F32(load_uint16(values) << 16); });
  } else {
    widen_all<int8_t>(factors.values, index, wide, [](auto* values) { return to_float(load_int8(values)); });
  }
}

// One group of a tile's rows, each lane a row. A code `c` stands for `c * slope + intercept`.
template <int kTileRows>
struct Affine {
  F32 slopes[kTileRows / kLanes], intercepts[kTileRows / kLanes];
};

// Walks along a tile's columns, keeping track of the group without dividing.
template <int kTileRows>
class Groups {
 public:
  // Codes are counted from `origin`.
  Groups(const Weight& weight, int64_t tile, float origin = 0)
      : weight_(weight),
        step_(weight.step),
        level_at_origin_(origin * weight.step - weight.offset),
        group_(tile * weight.groups - 1),
        first_super_group_(tile * (weight.columns / kSuperGroupColumns)) {}

  // Columns must come in order and skip no group. Padding belongs to the last group.
  JAXQ_INLINE_ON_X86 Affine<kTileRows> at(int64_t column) {
    if (column >= end_ && column < weight_.columns) {
      end_ += weight_.group_size;
      ++group_;
    }
    Affine<kTileRows> affine;
    F32 values[kVectors];
    load_both_levels(weight_.scales, weight_.super_scales, column, values);
    JAXQ_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
      affine.slopes[vector] = values[vector] * step_;
      affine.intercepts[vector] = values[vector] * level_at_origin_;
    }
    if (weight_.biases.values) {
      load_both_levels(weight_.biases, weight_.super_biases, column, values);
      JAXQ_UNROLL for (int vector = 0; vector < kVectors; ++vector) affine.intercepts[vector] += values[vector];
    }
    return affine;
  }

 private:
  static constexpr int kVectors = kTileRows / kLanes;

  JAXQ_INLINE void load_both_levels(const Factors& factors, const Factors& supers, uint64_t column,
                                    F32 (&values)[kVectors]) const {
    load_factors(factors, group_ * kTileRows, values);
    if (factors.type == FactorType::kInt8) {
      F32 multipliers[kVectors];
      load_factors(supers, (first_super_group_ + column / kSuperGroupColumns) * kTileRows, multipliers);
      JAXQ_UNROLL for (int vector = 0; vector < kVectors; ++vector) values[vector] *= multipliers[vector];
    }
  }

  const Weight& weight_;
  const float step_, level_at_origin_;
  int64_t group_, first_super_group_, end_ = 0;
};

constexpr uint32_t kEachByte = 0x01010101;

// Code `position` of every stream of one part of `kBits` lines, each in its byte. `kBytes` has a one in the
// bytes that are wanted, once the words have been shifted down by `skipped_bits`.
template <int kBits, uint32_t kBytes = kEachByte>
JAXQ_INLINE U32 unpack(const uint8_t* lines, int position, int skipped_bits = 0) {
  constexpr uint32_t kMask = (1 << kBits) - 1;
  const auto words = [&](int line) { return load<U32>(lines + line * kLineBytes) >> skipped_bits; };
  const int line = position * kBits / 8, shift = position * kBits % 8;
  const uint32_t in_first_line = kMask & (0xFF >> shift);
  U32 codes = words(line) >> shift & in_first_line * kBytes;
  if (in_first_line != kMask) codes |= words(line + 1) << (8 - shift) & (kMask ^ in_first_line) * kBytes;
  return codes;
}

// The running sums of a tile: for each token, its rows in order.
template <int kTokens, int kTileRows>
struct Sums {
  JAXQ_INLINE explicit Sums(int tokens) {
    for (int token = 0; token < tokens; ++token) {
      for (F32& sum : values[token]) sum = F32{};
    }
  }

  void write(const Weight& weight, int64_t tile, int tokens, float* y) const {
    for (int token = 0; token < tokens; ++token) {
      for (int vector = 0; vector < kTileRows / kLanes; ++vector) {
        const int64_t row = tile * kTileRows + vector * kLanes, rows_left = weight.rows - row;
        const F32 sum = values[token][vector];
        if (rows_left >= kLanes) {
          std::memcpy(y + token * weight.rows + row, &sum, sizeof sum);
        } else if (rows_left > 0) {
          std::memcpy(y + token * weight.rows + row, &sum, rows_left * sizeof(float));
        }
      }
    }
  }

  F32 values[kTokens][kTileRows / kLanes];
};

}  // namespace
}  // namespace jaxq
