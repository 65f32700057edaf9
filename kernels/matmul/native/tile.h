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

// An Intel core reads memory half as fast again from many pages at once. An AMD core is slowed by that.
JAXQ_INLINE bool prefers_many_streams() {
#ifdef __x86_64__
  return __builtin_cpu_is("intel");
#else
  return false;
#endif
}

// Prefetches while a band of `kTiles` tiles is multiplied, in `steps` steps that take `kTileLines` from each.
template <bool kLone, int kTiles, int kTileLines>
class ReadAhead {
 public:
  static constexpr int kLines = kTiles * kTileLines;

  JAXQ_INLINE ReadAhead(const uint8_t* codes, int64_t steps) : next_(reinterpret_cast<uintptr_t>(codes)) {
    if (is_in_parts_) {
      next_band_in_parts(steps);
    } else {
      ahead_in_each_tile(steps);
    }
  }

  JAXQ_INLINE void fetch(int line) const {
    const void* const address = reinterpret_cast<const void*>(next_ + offsets_[line]);
    if (kLone && kIsAvx512 && !is_in_parts_) {
      // A lone token reads each weight once and at once, so it need not push all else out of the caches.
      // That pays on Zen 5, but not on Zen 3, which has no AVX-512.
      __builtin_prefetch(address, 0, 0);
    } else {
      prefetch_near(address, 0);
    }
  }

  JAXQ_INLINE void step() {
    next_ += step_bytes_;
    if (kTiles > 1 && --steps_in_band_ == 0) next_ += to_next_band_;
  }

 private:
  // Divides as many bytes as the band has into parts, each of which gives a `run` of lines to a step.
  JAXQ_INLINE void divide(int64_t steps, int run) {
    JAXQ_UNROLL for (int line = 0; line < kLines; ++line) {
      offsets_[line] = (line / run * run * steps + line % run) * kLineBytes;
    }
    step_bytes_ = run * kLineBytes;
  }

  JAXQ_INLINE void next_band_in_parts(int64_t steps) {
    // Parts that share a page confuse the hardware's prefetcher.
    constexpr int kShortestPart = 48;
    int shift = 0;
    while ((kLines >> shift) % 2 == 0 && (steps << shift) < kShortestPart) ++shift;
    divide(steps, 1 << shift);
    next_ += steps * kLines * kLineBytes;
  }

  // At its tile's end, each stream goes on to its tile in the next band.
  JAXQ_INLINE void ahead_in_each_tile(int64_t steps) {
    divide(steps, kTileLines);
    constexpr int kLeadBytes = kIsAvx512 ? 2 * kPrefetchBytes : kPrefetchBytes / 2;
    int64_t lead = kLeadBytes / (kLines * kLineBytes);
    if (kTiles > 1) lead = smaller(lead, steps);
    steps_in_band_ = steps - lead;
    to_next_band_ = (kTiles - 1) * steps * step_bytes_;
    next_ += lead * step_bytes_ + (steps_in_band_ == 0 ? to_next_band_ : 0);
  }

  const bool is_in_parts_ = prefers_many_streams();
  uintptr_t next_, offsets_[kLines], step_bytes_, to_next_band_ = 0;
  int64_t steps_in_band_ = 0;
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
