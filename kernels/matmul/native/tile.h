// Reading one tile's codes, and writing its products.
#pragma once

#include "kernel.h"
#include "backends/native/simd.h"

namespace jaxq {
namespace {

// A line is read as this many vectors.
constexpr int kParts = kLineBytes / kVectorBytes;

// So many of them go side by side in a batch's register tile.
constexpr int kTileParts = smaller(kParts, 2);

// The hardware's prefetchers stop at the end of each page.
constexpr int kPrefetchBytes = 4096;

JAXQ_INLINE void prefetch(const void* address, int bytes_ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + bytes_ahead), 0, 2);
}

// Into the first-level cache.
JAXQ_INLINE void prefetch_near(const void* address, int64_t bytes_ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + bytes_ahead));
}

JAXQ_INLINE void prefetch_lines(const uint8_t* lines, int count) {
  JAXQ_UNROLL for (int line = 0; line < count; ++line) prefetch(lines, kPrefetchBytes + line * kLineBytes);
}

// While some codes are multiplied, in `steps` steps of `kLines` lines, this fetches as many that follow them.
// A core reads memory faster from several pages at once than from one, so those are fetched in several parts.
template <int kLines>
class ReadAhead {
 public:
  JAXQ_INLINE ReadAhead(const uint8_t* codes, int64_t steps) {
    // Parts that share a page confuse the hardware's prefetcher.
    constexpr int kShortestPart = 48;
    int shift = 0;
    while ((kLines >> shift) % 2 == 0 && (steps << shift) < kShortestPart) ++shift;
    const int run = 1 << shift;
    JAXQ_UNROLL for (int line = 0; line < kLines; ++line) {
      offsets_[line] = ((line & -run) * steps + (line & (run - 1))) * kLineBytes;
    }
    step_bytes_ = run * kLineBytes;
    next_ = reinterpret_cast<uintptr_t>(codes) + steps * kLines * kLineBytes;
  }

  JAXQ_INLINE void fetch(int line) const { prefetch_near(reinterpret_cast<const void*>(next_), offsets_[line]); }

  JAXQ_INLINE void step() { next_ += step_bytes_; }

 private:
  uintptr_t offsets_[kLines], step_bytes_, next_;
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

// Neighbouring tiles that are multiplied side by side. If the rows end sooner, the last tile repeats.
template <int kTiles>
struct Band {
  JAXQ_INLINE Band(int64_t tile) {
    for (int64_t& own : tiles) own = tile;
  }

  JAXQ_INLINE Band(int64_t first, int tile_rows, const Products& y) {
    const int64_t last = (y.first_row + y.rows - 1) / tile_rows;
    for (int i = 0; i < kTiles; ++i) tiles[i] = smaller(first + i, last);
  }

  int64_t tiles[kTiles];
};

// The running sums of some tiles: for each token, their rows in order.
template <int kTokens, int kTileRows, int kTiles = 1>
struct Sums {
  static constexpr int kRows = kTiles * kTileRows;

  JAXQ_INLINE explicit Sums(int tokens) {
    for (int token = 0; token < tokens; ++token) {
      for (F32& sum : values[token]) sum = F32{};
    }
  }

  JAXQ_INLINE void write(int64_t tile, int tokens, const Products& y) const {
    const int64_t row = tile * kTileRows - y.first_row;
    const int64_t first = larger<int64_t>(0, -row), end = smaller<int64_t>(kRows, y.rows - row);
    for (int token = 0; token < tokens; ++token) {
      F32 sums[kRows / kLanes];
      JAXQ_UNROLL for (int vector = 0; vector < kRows / kLanes; ++vector) {
        sums[vector] = values[token][vector];
      }
      if (end - first == kRows) {
        std::memcpy(y.tokens[token] + row, sums, sizeof sums);
      } else {
        std::memcpy(y.tokens[token] + (row + first), reinterpret_cast<float*>(sums) + first,
                    (end - first) * sizeof(float));
      }
    }
  }

  F32 values[kTokens][kRows / kLanes];
};

}  // namespace
}  // namespace jaxq
