// Products straight from a bfloat16 cache, for so few rows that widening a block would not repay itself.
// Each sum runs in the order of `multiply_floats`, and so has the same bits.
#pragma once

#include "blocks.h"

namespace jaxq::paged {
namespace {

constexpr int kMostDirectRows = 4;

// A block's keys must then lie side by side.
JAXQ_INLINE bool reads_directly(const Cache& cache, const Tile& tile) {
  return tile.count <= kMostDirectRows && cache.element == Element::kBfloat16 &&
         cache.rounding == Rounding::kNone && cache.page_size % kBlockKeys == 0;
}

JAXQ_INLINE void prefetch_halves(const uint16_t* first, int count) {
  for (int i = 0; i < count; i += 2 * kLineFloats) __builtin_prefetch(first + i, 0, 3);
}

// Asks for the keys of a segment's blocks side by side, since a core reads several pages faster than one.
JAXQ_INLINE void prefetch_keys(const Cache& cache, const int64_t* slots, int first, int count) {
  for (int key = 0; key < kBlockKeys; ++key) {
    for (int block = first; block + key < count; block += kBlockKeys) {
      prefetch_halves(static_cast<const uint16_t*>(cache.keys) + slots[block + key] * cache.width, cache.width);
    }
  }
}

// The logits of one block of `keys`. It asks for as many bytes from `ahead` as it reads.
template <int kRows>
void multiply_keys(const float* queries, const uint16_t* keys, const uint16_t* ahead, int64_t width,
                   float* logits) {
  constexpr int kVectors = smaller(kBlockKeys / kLanes, kRows <= 2 ? 4 : 2), kKeys = kVectors * kLanes;
  for (int first = 0; first < kBlockKeys; first += kKeys) {
    F32 sums[kRows][kVectors] = {};
    for (int64_t column = 0; column < width; column += 8, ahead += 8 * kKeys) {
      prefetch_halves(ahead, 8 * kKeys);
      JAXQ_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
        F32 pairs[4];  // two columns move as one float
        const uint16_t* const corner = keys + (first + vector * kLanes) * width + column;
        load_columns(reinterpret_cast<const float*>(corner), width / 2, pairs);
        JAXQ_UNROLL for (int i = 0; i < 8; ++i) {
          const F32 wide = F32(i % 2 ? U32(pairs[i / 2]) & 0xFFFF0000 : U32(pairs[i / 2]) << 16);
          JAXQ_UNROLL for (int row = 0; row < kRows; ++row) {
            sums[row][vector] = multiply_add(splat(queries[row * width + column + i]), wide, sums[row][vector]);
          }
        }
      }
    }
    JAXQ_UNROLL for (int row = 0; row < kRows; ++row) {
      JAXQ_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
        store_floats(logits + row * kSegmentKeys + first + vector * kLanes, sums[row][vector]);
      }
    }
  }
}

// The weighted sums of the values in `count` slots. It asks for the keys in the slots `ahead`.
template <int kRows>
void multiply_values(const Cache& cache, const float* weights, const int64_t* slots, const int64_t* ahead,
                     int count, float* output) {
  constexpr int kVectors = smaller(kWidthMultiple / kLanes, kRows <= 3 ? 4 : 2);
  const int64_t width = cache.width;
  for (int64_t column = 0; column < width; column += kVectors * kLanes) {
    F32 sums[kRows][kVectors] = {};
    for (int key = 0; key < count; ++key) {
      prefetch_halves(static_cast<const uint16_t*>(cache.keys) + ahead[key] * width + column, 1);
      JAXQ_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
        const F32 wide = widened<Element::kBfloat16>(cache.values, slots[key] * width + column + vector * kLanes);
        JAXQ_UNROLL for (int row = 0; row < kRows; ++row) {
          sums[row][vector] = multiply_add(splat(weights[row * kSegmentKeys + key]), wide, sums[row][vector]);
        }
      }
    }
    JAXQ_UNROLL for (int row = 0; row < kRows; ++row) {
      JAXQ_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
        store_floats(output + row * sums_floats(width) + column + vector * kLanes, sums[row][vector]);
      }
    }
  }
}

// By the number of rows, less one.
constexpr decltype(&multiply_keys<1>) kMultiplyKeys[kMostDirectRows] = {multiply_keys<1>, multiply_keys<2>,
                                                                        multiply_keys<3>, multiply_keys<4>};
constexpr decltype(&multiply_values<1>) kMultiplyValues[kMostDirectRows] = {
    multiply_values<1>, multiply_values<2>, multiply_values<3>, multiply_values<4>};

}  // namespace
}  // namespace jaxq::paged
