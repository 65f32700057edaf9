// Reading one tile of a weight, and writing its products.
#pragma once

#include "kernel.h"
#include "simd.h"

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
  for (int line = 0; line < count; ++line) prefetch(lines, kPrefetchBytes + line * kLineBytes);
}

template <typename T>
JAXQ_INLINE const T* factors_at(const Factors& factors, int64_t index) {
  const T* values = static_cast<const T*>(factors.values) + index;
  prefetch(values, kPrefetchBytes / 4);
  return values;
}

JAXQ_INLINE F32 load_factors(const Factors& factors, int64_t index) {
  if (factors.type == FactorType::kFloat16) return load_float16(factors_at<uint16_t>(factors, index));
  if (factors.type == FactorType::kFloat32) return load<F32>(factors_at<float>(factors, index));
  if (factors.type == FactorType::kInt8) return to_float(load_int8(factors_at<int8_t>(factors, index)));
  return F32(load_uint16(factors_at<uint16_t>(factors, index)) << 16);
}

// A code `c` stands for `c * slope + intercept`. Each lane is a row.
struct Affine {
  F32 slope, intercept;
};

// Walks along a tile's columns, keeping track of the group without dividing.
class Groups {
 public:
  Groups(const Weight& weight, int64_t tile)
      : weight_(weight),
        index_(tile * weight.groups * weight.tile_rows),
        first_super_group_(tile * (weight.columns / kSuperGroupColumns)),
        end_(weight.group_size) {}

  // Columns must come in order and skip no group. Padding belongs to the last group.
  JAXQ_INLINE void seek(int64_t column) {
    if (column >= end_ && column < weight_.columns) {
      end_ += weight_.group_size;
      index_ += weight_.tile_rows;
    }
    column_ = column;
  }

  // For a vector of the tile's rows, from `row` on.
  JAXQ_INLINE Affine affine(int row) const {
    const F32 scale = load_levels(weight_.scales, weight_.super_scales, row);
    F32 intercept = scale * -weight_.offset;
    if (weight_.biases.values) intercept += load_levels(weight_.biases, weight_.super_biases, row);
    return {scale * weight_.step, intercept};
  }

 private:
  JAXQ_INLINE F32 load_levels(const Factors& factors, const Factors& multipliers, int row) const {
    const F32 values = load_factors(factors, index_ + row);
    if (factors.type != FactorType::kInt8) return values;
    const int64_t super_group = first_super_group_ + uint64_t(column_) / kSuperGroupColumns;
    return values * load_factors(multipliers, super_group * weight_.tile_rows + row);
  }

  const Weight& weight_;
  int64_t index_, first_super_group_, end_, column_ = 0;
};

// Code `position` of every stream of one part of `kBits` lines, each in a byte.
template <int kBits>
JAXQ_INLINE U32 unpack(const uint8_t* lines, int position) {
  constexpr uint32_t kEachByte = 0x01010101, kMask = (1 << kBits) - 1;
  const int line = position * kBits / 8, shift = position * kBits % 8;
  const uint32_t in_first_line = kMask & (0xFF >> shift);
  U32 codes = load<U32>(lines + line * kLineBytes) >> shift & in_first_line * kEachByte;
  if (in_first_line != kMask) {
    codes |= load<U32>(lines + (line + 1) * kLineBytes) << (8 - shift) & (kMask ^ in_first_line) * kEachByte;
  }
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

  JAXQ_INLINE void write(const Weight& weight, int64_t tile, int tokens, float* y) const {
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
