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

// To sum a whole word at once, it must lie in one half of the block. This moves the first half's bytes to the
// even words, and the second's to the odd ones.
template <typename Word>
JAXQ_INLINE void separate_halves(Word* words) {
  JAXQ_UNROLL for (int p = 0; p < kStreamColumns; p += 2) {
    const Word even = words[p], odd = words[p + 1];
    words[p] = (even & 0xFFFF) | odd << 16;
    words[p + 1] = even >> 16 | (odd & 0xFFFF0000);
  }
}

template <int kSpans, bool kBoundPairs>
JAXQ_INLINE void round_block(const float* x, RoundedBlock<kSpans>& block) {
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
  block.scale = scale_for(largest);
  const float reciprocal = 1 / block.scale;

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

template <int kSpans, bool kBoundPairs, bool kSeparateHalves>
void round_tokens(const Weight& weight, const float* const* x, int tokens, void* prepared) {
  for (int token = 0; token < tokens; ++token) {
    for (int64_t column = 0; column < weight.columns; column += kBlockColumns) {
      auto& block = static_cast<RoundedBlock<kSpans>*>(prepared)[column / kBlockColumns * tokens + token];
      float spare[kBlockColumns];
      round_block<kSpans, kBoundPairs>(padded(x[token] + column, weight.columns - column, spare), block);
      if (kSeparateHalves) separate_halves(block.levels);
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

  // The sums of a register tile, whose parts share each load of a token, and whose tokens each of a part.
  static constexpr int kTileSums = kVectorBytes == 16 && !kDots ? 2 : 8;
  static constexpr int kTileTokens = larger(kTileSums / kTileParts / kPlanes / kSpans, 1);

  using Block = RoundedBlock<kSpans>;
  using Affines = Affine<kShortTileRows>[kSpans];
  using PartBytes = U32[kPlanes][kStreamColumns];

  template <bool kLone>
  static Kernel form(const Weight& weight) {
    constexpr auto prepare = round_tokens<kSpans, !kDots && kByteBits == 8, kSeparates<kLone>>;
    return {kMostTokens, weight.blocks * sizeof(Block), prepare, multiply<kLone>};
  }

  template <bool kLone>
  static JAXQ_INLINE void unpack_part(const Weight& weight, const uint8_t* lines, PartBytes& bytes) {
    JAXQ_UNROLL for (int plane = 0; plane < kPlanes; ++plane) {
      JAXQ_UNROLL for (int p = 0; p < kStreamColumns; ++p) {
        const U32 codes = unpack<kBits>(lines, p);
        bytes[plane][p] = kReading == Reading::kInteger ? codes : U32(look_up(weight.table_bytes[plane], codes));
        if (kFlipsBytes) bytes[plane][p] ^= 0x80 * kEachByte;
      }
      if (kSeparates<kLone>) separate_halves(bytes[plane]);
    }
  }

  // Sums one plane's products with each token's levels, by span.
  template <bool kSeparated, int kTokens>
  static JAXQ_INLINE void sum_plane(const PartBytes* bytes, int plane, const Block* blocks,
                                    I32 (&dots)[kTokens][kTileParts][kSpans]) {
    constexpr int kStride = kSeparated ? 2 : 1, kWords = kStreamColumns / kStride;
    constexpr int kRun = kDots ? kWords : kLongestRun < kWords ? kLongestRun : kWords;
    JAXQ_UNROLL for (int first = 0; first < kStreamColumns; first += kRun) {
      const int span = first / kWords;
      I32 runs[kTokens][kTileParts] = {};
      JAXQ_UNROLL for (int word = first; word < first + kRun; ++word) {
        const int p = word % kWords * kStride + span;
        U32 codes[kTileParts];
        JAXQ_UNROLL for (int part = 0; part < kTileParts; ++part) {
          codes[part] = bytes[part][plane][p];
          if (kTokens > 1) hold_in_register(codes[part]);
        }
        JAXQ_UNROLL for (int token = 0; token < kTokens; ++token) {
          JAXQ_UNROLL for (int part = 0; part < kTileParts; ++part) {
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
        JAXQ_UNROLL for (int part = 0; part < kTileParts; ++part) {
          const I32 run = runs[token][part];
          I32* const own = dots[token][part];
          if constexpr (kHalves && !kSeparated) {
            own[0] += low_shorts(I16(run));
            own[1] += high_shorts(I16(run));
          } else {
            own[span] += kDots ? run : dot_shorts(I16(run), I16{} + 1);
          }
          settle(own[span]);
        }
      }
    }
  }

  // `kTokens` tokens times the `kTileParts` parts from `first_part` on.
  template <bool kSeparated, int kTokens>
  static JAXQ_INLINE void add_block(const PartBytes* bytes, const Affines& affines, int first_part,
                                    const Block* blocks, F32 (*sums)[kParts]) {
    I32 dots[kPlanes][kTokens][kTileParts][kSpans] = {};
    JAXQ_UNROLL for (int plane = 0; plane < kPlanes; ++plane) {
      sum_plane<kSeparated>(bytes, plane, blocks, dots[plane]);
    }
    JAXQ_UNROLL for (int token = 0; token < kTokens; ++token) {
      const Block& block = blocks[token];
      JAXQ_UNROLL for (int part = 0; part < kTileParts; ++part) {
        const int vector = first_part + part;
        F32 sum = sums[token][vector];
        JAXQ_UNROLL for (int span = 0; span < kSpans; ++span) {
          I32 dot = dots[0][token][part][span];
          if constexpr (kPlanes == 2) dot += dots[1][token][part][span] * 256;
          sum = multiply_add(affines[span].intercepts[vector], splat(block.sums[span]), sum);
          sum = multiply_add(to_float(dot), affines[span].slopes[vector] * block.scale, sum);
        }
        sums[token][vector] = sum;
      }
    }
  }

  // A batch's tokens overflow the nearest cache, and pass faster than the hardware fetches them.
  static JAXQ_INLINE void prefetch_tokens(const Block* blocks) {
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(blocks) + kPrefetchBytes / 4;
    JAXQ_UNROLL for (size_t byte = 0; byte < kTileTokens * sizeof(Block); byte += kLineBytes) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead + byte));
    }
  }

  // A block is unpacked once, and all tokens pass it. A lone token's sums stay in registers.
  template <bool kLone>
  static void multiply(const Weight& weight, int64_t tile, const void* prepared, int tokens, const Products& y) {
    constexpr bool kSeparated = kSeparates<kLone>;
    if (kLone) tokens = 1;
    Sums<kLone ? 1 : kMostTokens, kShortTileRows> sums(tokens);
    Groups<kShortTileRows> groups(weight, tile, kOrigin);
    const Block* blocks = static_cast<const Block*>(prepared);
    const uint8_t* lines = weight.codes + tile * weight.blocks * kBits * kLineBytes;
    for (int64_t column = 0; column < weight.columns; column += kBlockColumns) {
      prefetch_lines(lines, kBits);
      Affines affines;
      JAXQ_UNROLL for (int span = 0; span < kSpans; ++span) affines[span] = groups.at(column + span * kSpanColumns);
      for (int first = 0; first < kParts; first += kTileParts) {
        PartBytes bytes[kTileParts];
        JAXQ_UNROLL for (int part = 0; part < kTileParts; ++part) {
          unpack_part<kLone>(weight, lines + (first + part) * kVectorBytes, bytes[part]);
        }
        int token = 0;
        if constexpr (!kLone && kTileTokens > 1) {
#pragma GCC unroll 1
          for (; token + kTileTokens <= tokens; token += kTileTokens) {
            prefetch_tokens(blocks + token);
            add_block<kSeparated, kTileTokens>(bytes, affines, first, blocks + token, sums.values + token);
          }
        }
#pragma GCC unroll 1
        for (; token < tokens; ++token) {
          add_block<kSeparated, 1>(bytes, affines, first, blocks + token, sums.values + token);
        }
      }
      lines += kBits * kLineBytes;
      blocks += tokens;
    }
    sums.write(tile, tokens, y);
  }
};

}  // namespace
}  // namespace jaxq
