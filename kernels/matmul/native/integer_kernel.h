// Short tiles times activations rounded to int8, with a scale for each block.
#pragma once

#include "activations.h"
#include "groups.h"
#include "tile.h"

namespace jaxq {
namespace {

// One token's share of a block. They are prepared as `[blocks, tokens]`.
template <int kSpans>
struct RoundedBlock {
  uint32_t levels[kStreamColumns];  // byte `s` of word `p` meets code `p` of stream `s`
  float scale;
  float sums[kSpans];  // of the rounded values
};

// To sum a whole word at once, it must lie in one half of the block. This joins the bytes that two words have
// in the first half, or in the second.
template <typename Word>
JAXQ_INLINE Word halves_of(Word even, Word odd, bool second) {
#ifdef __AVX512BW__
  if constexpr (sizeof(Word) == kVectorBytes) {
    const Integers swap = _mm512_set4_epi32(0x0D0C0F0E, 0x09080B0A, 0x05040706, 0x01000302);
    return second ? Word(_mm512_mask_shuffle_epi8(Integers(odd), 0x3333333333333333, Integers(even), swap))
                  : Word(_mm512_mask_shuffle_epi8(Integers(even), 0xCCCCCCCCCCCCCCCC, Integers(odd), swap));
  }
#endif
  return second ? even >> 16 | (odd & 0xFFFF0000) : (even & 0xFFFF) | odd << 16;
}

JAXQ_INLINE void separate_halves(uint32_t* words) {
  JAXQ_UNROLL for (int p = 0; p < kStreamColumns; p += 2) {
    const uint32_t even = words[p], odd = words[p + 1];
    words[p] = halves_of(even, odd, false);
    words[p + 1] = halves_of(even, odd, true);
  }
}

// The magnitude that is to become level 127.
template <bool kBoundPairs>
JAXQ_INLINE int32_t largest_in_block(const float* x) {
  int32_t largest = 0;
  for (int i = 0; i < kBlockColumns; ++i) largest = larger(largest, magnitude(x[i]));
  if (kBoundPairs) {
    // Two products with codes up to 255 fit in 16 bits if their levels sum to at most 128. Bounding those
    // sums costs a third of a bit on Gaussian values and nothing beside an outlier.
    for (int i = 0; i < kStreamColumns; ++i) {
      largest = larger(largest, magnitude((x[i] + x[i + 8]) * kSumMargin));
      largest = larger(largest, magnitude((x[i + 16] + x[i + 24]) * kSumMargin));
    }
  }
  return largest;
}

template <int kSpans>
JAXQ_INLINE void round_block(const float* x, float scale, float reciprocal, RoundedBlock<kSpans>& block) {
  block.scale = scale;
  uint32_t levels[kBlockColumns];
  for (int i = 0; i < kBlockColumns; ++i) {
    const float rounded = x[i] * reciprocal + 1.5f * kRounder;
    levels[i] = load<uint32_t>(&rounded) - magnitude(1.5f * kRounder);
  }
  for (int i = 0; i < kStreamColumns; ++i) {
    block.levels[i] = (levels[i] & 0xFF) | (levels[i + 8] & 0xFF) << 8 | (levels[i + 16] & 0xFF) << 16 |
                      levels[i + 24] << 24;
  }
  constexpr int kSpanColumns = kBlockColumns / kSpans;
  for (int span = 0; span < kSpans; ++span) {
    uint32_t sum = 0;
#pragma GCC unroll 1  // unrolled, it is not vectorised
    for (int i = 0; i < kSpanColumns; ++i) sum += levels[span * kSpanColumns + i];
    block.sums[span] = int32_t(sum) * block.scale;
  }
}

// Finding a scale is one long chain of instructions, so a run of blocks finds its scales together.
template <int kSpans, bool kBoundPairs, bool kSeparateHalves>
void round_tokens(const Weight& weight, const float* const* x, int tokens, void* prepared) {
  constexpr int kRun = 16;
  const int64_t blocks = weight.blocks, whole_blocks = weight.columns / kBlockColumns;
  for (int token = 0; token < tokens; ++token) {
    float spare[kBlockColumns];
    const float* const row = x[token];
    if (whole_blocks < blocks) padded(row + whole_blocks * kBlockColumns, weight.columns % kBlockColumns, spare);
    const auto values = [&](int64_t block) { return block < whole_blocks ? row + block * kBlockColumns : spare; };
    for (int64_t first = 0; first < blocks; first += kRun) {
      const int count = smaller<int64_t>(kRun, blocks - first);
      int32_t largest[kRun] = {};
      float scales[kRun], reciprocals[kRun];
#pragma GCC unroll 1
      for (int i = 0; i < count; ++i) largest[i] = largest_in_block<kBoundPairs>(values(first + i));
#pragma GCC unroll 1  // unrolled, it is not vectorised
      for (int i = 0; i < kRun; ++i) {
        scales[i] = scale_for(largest[i]);
        reciprocals[i] = 1 / scales[i];
      }
#pragma GCC unroll 1
      for (int i = 0; i < count; ++i) {
        auto& block = static_cast<RoundedBlock<kSpans>*>(prepared)[(first + i) * tokens + token];
        round_block(values(first + i), scales[i], reciprocals[i], block);
        if (kSeparateHalves) separate_halves(block.levels);
      }
    }
  }
}

// With `kHalves`, groups may end in the middle of a block. A table's codes become bytes by a shuffle. With
// `kDots` the CPU multiplies and sums four bytes in one instruction, and otherwise two.
template <int kBits, Reading kReading, bool kHalves, bool kDots>
class IntegerKernel {
 public:
  static Kernel describe(const Weight& weight, bool lone) {
    // The form for one token gains too little on the rarer types to be worth its time to compile.
    constexpr bool kIsRare = kBits == 1 || kBits == 7 || (kHalves && (kBits == 5 || kBits == 8));
    return lone ? form<!kIsRare>(weight) : form<false>(weight);
  }

 private:
  static constexpr int kSpans = kHalves ? 2 : 1;
  static constexpr int kSpanColumns = kBlockColumns / kSpans;
  // The bytes of a number, and the bits that each may use.
  static constexpr int kPlanes = kReading == Reading::kShortTable ? 2 : 1;
  static constexpr int kByteBits = kReading == Reading::kInteger ? kBits : 8;
  // Where dot products take signed bytes, each byte is counted from 128, and so a number from this.
  static constexpr bool kFlipsBytes = kDots && kDotsAreSigned && kByteBits == 8;
  static constexpr float kOrigin = kFlipsBytes ? (kPlanes == 2 ? 0x8080 : 0x80) : 0;

  // A batch repays the work of separating the halves. A lone token sums them in the halves of each lane.
  template <bool kLone>
  static constexpr bool kSeparates = kHalves && (kDots || (!kLone && kByteBits < 8));
  // How many results of `dot_bytes` can be summed in 16 bits.
  static constexpr int kLongestRun = kByteBits <= 4 ? 8 : kByteBits <= 6 ? 128 >> kByteBits : 1;

  // AVX-512's line is one vector, so there it takes several tiles to share each load of a token. A lone token
  // waits for memory instead, and one tile after another is read fastest.
  template <bool kLone>
  static constexpr int kBandTiles = kIsAvx512 && !kLone ? 2 : 1;
  // The vectors of rows that go side by side.
  template <bool kLone>
  static constexpr int kBandWidth = kBandTiles<kLone> * kTileParts;

  // The sums of a register tile, whose parts share each load of a token, and whose tokens each of a part.
  static constexpr int kTileSums = kVectorBytes == 16 && !kDots ? 2 : 8;
  static constexpr int kTileTokens = larger(kTileSums / kBandWidth<false> / kPlanes / kSpans, 1);

  using Block = RoundedBlock<kSpans>;

  template <bool kLone>
  static Kernel form(const Weight& weight) {
    constexpr auto prepare = round_tokens<kSpans, !kDots && kByteBits == 8, kSeparates<kLone>>;
    return {kMostTokens, weight.blocks * sizeof(Block), prepare, multiply<kLone>, nullptr, kBandTiles<kLone>};
  }

  // The bytes that meet word `p` of a token's levels.
  template <bool kSeparated>
  static JAXQ_INLINE U32 unpack_bytes(const Weight& weight, const uint8_t* lines, int plane, int p) {
    U32 codes = unpack<kBits>(lines, p);
    if constexpr (kSeparated) codes = halves_of(unpack<kBits>(lines, p & ~1), unpack<kBits>(lines, p | 1), p & 1);
    const U32 bytes = kReading == Reading::kInteger ? codes : U32(look_up(weight.table_bytes[plane], codes));
    return kFlipsBytes ? bytes ^ 0x80 * kEachByte : bytes;
  }

  // Sums one plane's products with each token's levels, by span.
  template <bool kSeparated, typename Bytes, int kTokens, int kWidth>
  static JAXQ_INLINE void sum_plane(Bytes bytes, int plane, const Block* blocks,
                                    I32 (&dots)[kTokens][kWidth][kSpans]) {
    constexpr int kStride = kSeparated ? 2 : 1, kWords = kStreamColumns / kStride;
    constexpr int kRun = kDots ? kWords : kLongestRun < kWords ? kLongestRun : kWords;
    JAXQ_UNROLL for (int first = 0; first < kStreamColumns; first += kRun) {
      const int span = first / kWords;
      I32 runs[kTokens][kWidth] = {};
      JAXQ_UNROLL for (int word = first; word < first + kRun; ++word) {
        const int p = word % kWords * kStride + span;
        U32 codes[kWidth];
        JAXQ_UNROLL for (int part = 0; part < kWidth; ++part) {
          codes[part] = bytes(part, plane, p);
          if (kTokens > 1 && !kIsAvx512) hold_in_register(codes[part]);
        }
        JAXQ_UNROLL for (int token = 0; token < kTokens; ++token) {
          JAXQ_UNROLL for (int part = 0; part < kWidth; ++part) {
            I32& run = runs[token][part];
            if constexpr (kDots) {
              add_dots(run, codes[part], blocks[token].levels[p]);
            } else {
              run = I32(I16(run) + dot_bytes(codes[part], splat(blocks[token].levels[p])));
              settle(run);
            }
          }
        }
      }
      JAXQ_UNROLL for (int token = 0; token < kTokens; ++token) {
        JAXQ_UNROLL for (int part = 0; part < kWidth; ++part) {
          const I32 run = runs[token][part];
          I32* const own = dots[token][part];
          if constexpr (kHalves && !kSeparated) {
            own[0] += low_shorts(I16(run));
            own[1] += high_shorts(I16(run));
          } else {
            own[span] += kDots ? run : dot_shorts(I16(run), I16{} + 1);
          }
          if (!kDots || !kIsAvx512) settle(own[span]);
        }
      }
    }
  }

  // `kTokens` tokens times the vectors of rows from `first_part` on. `bytes(part, plane, p)` gives codes.
  template <bool kLone, int kTokens, typename Bytes, typename Affines, typename TokenSums>
  static JAXQ_INLINE void add_block(Bytes bytes, const Affines& affines, int first_part, const Block* blocks,
                                    TokenSums* sums) {
    constexpr int kWidth = kBandWidth<kLone>;
    I32 dots[kPlanes][kTokens][kWidth][kSpans] = {};
    JAXQ_UNROLL for (int plane = 0; plane < kPlanes; ++plane) {
      sum_plane<kSeparates<kLone>>(bytes, plane, blocks, dots[plane]);
    }
    JAXQ_UNROLL for (int token = 0; token < kTokens; ++token) {
      const Block& block = blocks[token];
      // Read before the sums are stored, or they would be read again for each part.
      const float scale = block.scale;
      float block_sums[kSpans];
      JAXQ_UNROLL for (int span = 0; span < kSpans; ++span) block_sums[span] = block.sums[span];
      JAXQ_UNROLL for (int part = 0; part < kWidth; ++part) {
        const int vector = first_part + part;
        F32 sum = sums[token][vector];
        JAXQ_UNROLL for (int span = 0; span < kSpans; ++span) {
          I32 dot = dots[0][token][part][span];
          if constexpr (kPlanes == 2) dot += dots[1][token][part][span] * 256;
          sum = multiply_add(affines[span].intercepts[vector], splat(block_sums[span]), sum);
          sum = multiply_add(to_float(dot), affines[span].slopes[vector] * scale, sum);
        }
        sums[token][vector] = sum;
      }
    }
  }

  // A batch's tokens overflow the nearest cache, and pass faster than the hardware fetches them.
  static JAXQ_INLINE void prefetch_tokens(const Block* blocks) {
    JAXQ_UNROLL for (size_t byte = 0; byte < kTileTokens * sizeof(Block); byte += kLineBytes) {
      prefetch_near(blocks, kPrefetchBytes / 4 + byte);
    }
  }

  // A block is unpacked once, and all tokens pass it. A lone token's sums stay in registers.
  template <bool kLone>
  static void multiply(const Weight& weight, int64_t tile, const void* prepared, int tokens, const Products& y) {
    constexpr int kTiles = kBandTiles<kLone>, kWidth = kBandWidth<kLone>, kBlockBytes = kBits * kLineBytes;
    if (kLone) tokens = 1;
    const Band<kTiles> band(tile, kShortTileRows, y);
    Sums<kLone ? 1 : kMostTokens, kShortTileRows, kTiles> sums(tokens);
    Groups<kShortTileRows, kTiles> groups(weight, band, kOrigin);
    const Block* blocks = static_cast<const Block*>(prepared);
    const int64_t count = weight.blocks, tile_bytes = count * kBlockBytes;
    const uint8_t* lines[kTiles];
    JAXQ_UNROLL for (int i = 0; i < kTiles; ++i) lines[i] = weight.codes + band.tiles[i] * tile_bytes;
    ReadAhead<kLone, kTiles, kBits> ahead(lines[0], count);
    for (int64_t block = 0; block < count; ++block, blocks += tokens, ahead.step()) {
      JAXQ_UNROLL for (int line = 0; line < kTiles * kBits; ++line) ahead.fetch(line);
      Affine<kTiles * kShortTileRows> affines[kSpans];
      JAXQ_UNROLL for (int span = 0; span < kSpans; ++span) {
        affines[span] = groups.at(block * kBlockColumns + span * kSpanColumns);
      }
      for (int first = 0; first < kParts; first += kTileParts) {
        const auto unpacked = [&](int part, int plane, int p) __attribute__((always_inline)) {
          const uint8_t* own = lines[part / kParts] + block * kBlockBytes + (first + part % kParts) * kVectorBytes;
          return unpack_bytes<kSeparates<kLone>>(weight, own, plane, p);
        };
        if constexpr (kLone) {
          add_block<true, 1>(unpacked, affines, first, blocks, sums.values);
        } else {
          U32 bytes[kWidth][kPlanes][kStreamColumns];
          JAXQ_UNROLL for (int part = 0; part < kWidth; ++part) {
            JAXQ_UNROLL for (int plane = 0; plane < kPlanes; ++plane) {
              JAXQ_UNROLL for (int p = 0; p < kStreamColumns; ++p) bytes[part][plane][p] = unpacked(part, plane, p);
            }
          }
          const auto kept = [&](int part, int plane, int p) { return bytes[part][plane][p]; };
          int token = 0;
          if constexpr (kTileTokens > 1) {
#pragma GCC unroll 1
            for (; token + kTileTokens <= tokens; token += kTileTokens) {
              prefetch_tokens(blocks + token);
              add_block<false, kTileTokens>(kept, affines, first, blocks + token, sums.values + token);
            }
          }
#pragma GCC unroll 1
          for (; token < tokens; ++token) {
            add_block<false, 1>(kept, affines, first, blocks + token, sums.values + token);
          }
        }
      }
    }
    sums.write(tile, tokens, y);
  }
};

}  // namespace
}  // namespace jaxq
