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

// VNNI sums a whole word, which must then lie in one half of the block. This moves the first half's bytes to
// the even words, and the second's to the odd ones.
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

// With `kHalves`, groups may end in the middle of a block. A table's codes become bytes by a shuffle.
template <int kBits, Reading kReading, bool kHalves, bool kVnni>
class IntegerKernel {
 public:
  static Kernel describe(const Weight& weight) {
    constexpr auto prepare = round_tokens<kSpans, !kVnni && kByteBits == 8, kVnni && kHalves>;
    return {kMostTokens, weight.blocks * sizeof(Block), prepare, multiply};
  }

 private:
  static constexpr int kSpans = kHalves ? 2 : 1;
  static constexpr int kSpanColumns = kBlockColumns / kSpans;
  // The bytes of a number, and the bits that each may use.
  static constexpr int kPlanes = kReading == Reading::kShortTable ? 2 : 1;
  static constexpr int kByteBits = kReading == Reading::kInteger ? kBits : 8;
  // How many results of `dot_bytes` can be summed in 16 bits.
  static constexpr int kRun = kByteBits <= 4 ? 8 : kByteBits <= 6 ? 128 >> kByteBits : 1;
  // VNNI's sums wait for one another, so several tokens go side by side.
  static constexpr int kAbreast = kVnni ? 8 / kSpans / kPlanes : 1;

  using Block = RoundedBlock<kSpans>;

  // One part of a block of the weight, in registers.
  struct Unpacked {
    U32 bytes[kPlanes][kStreamColumns];
    F32 slopes[kSpans], intercepts[kSpans];
  };

  static JAXQ_INLINE void unpack_bytes(const Weight& weight, const uint8_t* lines, Unpacked& unpacked) {
    JAXQ_UNROLL for (int plane = 0; plane < kPlanes; ++plane) {
      JAXQ_UNROLL for (int p = 0; p < kStreamColumns; ++p) {
        const U32 codes = unpack<kBits>(lines, p);
        unpacked.bytes[plane][p] =
            kReading == Reading::kInteger ? codes : U32(look_up(weight.table_bytes[plane], codes));
      }
      if (kVnni && kHalves) separate_halves(unpacked.bytes[plane]);
    }
  }

  // Adds the products of a plane's bytes with each token's levels to its chains: one for each span,
  // or two for a lone token's only span.
  template <int kCount, int kChains>
  static JAXQ_INLINE void add_plane(const U32* bytes, const Block* blocks, I32 (&dots)[kCount][kChains]) {
    JAXQ_UNROLL for (int first = 0; first < kStreamColumns; first += kVnni ? 1 : kRun) {
      JAXQ_UNROLL for (int token = 0; token < kCount; ++token) {
        if constexpr (kVnni) {
          add_dots(dots[token][first % kChains], bytes[first], blocks[token].levels[first]);
        } else {
          I16 run = {};
          JAXQ_UNROLL for (int p = first; p < first + kRun; ++p) {
            run += dot_bytes(bytes[p], splat(blocks[token].levels[p]));
            settle(run);
          }
          dots[token][0] += kHalves ? low_shorts(run) : dot_shorts(run, I16{} + 1);
          if constexpr (kHalves) dots[token][1] += high_shorts(run);
          settle(dots[token][0]);
        }
      }
    }
  }

  template <int kCount>
  static JAXQ_INLINE void add_block(const Unpacked& unpacked, const Block* blocks, int part,
                                    F32 (*sums)[kParts]) {
    constexpr int kChains = kVnni && kCount == 1 && kPlanes == 1 ? 2 : kSpans;
    I32 dots[kPlanes][kCount][kChains] = {};
    JAXQ_UNROLL for (int plane = 0; plane < kPlanes; ++plane) {
      add_plane(unpacked.bytes[plane], blocks, dots[plane]);
    }
    JAXQ_UNROLL for (int token = 0; token < kCount; ++token) {
      const Block& block = blocks[token];
      F32 sum = sums[token][part];
      JAXQ_UNROLL for (int span = 0; span < kSpans; ++span) {
        I32 dot = dots[0][token][span];
        if constexpr (kChains > kSpans) dot += dots[0][token][1];
        if constexpr (kPlanes == 2) dot += dots[1][token][span] * 256;
        sum = multiply_add(unpacked.intercepts[span], splat(block.sums[span]), sum);
        sum = multiply_add(to_float(dot), unpacked.slopes[span] * block.scale, sum);
      }
      sums[token][part] = sum;
    }
  }

  // A batch's tokens overflow the nearest cache, and pass faster than the hardware fetches them.
  static JAXQ_INLINE void prefetch_tokens(const Block* blocks) {
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(blocks) + kPrefetchBytes / 4;
    JAXQ_UNROLL for (size_t byte = 0; byte < kAbreast * sizeof(Block); byte += kLineBytes) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead + byte));
    }
  }

  // A block is unpacked into registers once, and all tokens pass it. One token's sums stay in registers.
  template <int kTokens>
  static void multiply_up_to(const Weight& weight, int64_t tile, const Block* blocks, int tokens,
                             const Products& y) {
    if (kTokens == 1) tokens = 1;
    Sums<kTokens, kShortTileRows> sums(tokens);
    Groups<kShortTileRows> groups(weight, tile);
    const uint8_t* lines = weight.codes + tile * weight.blocks * kBits * kLineBytes;
    for (int64_t column = 0; column < weight.columns; column += kBlockColumns) {
      prefetch_lines(lines, kBits);
      Affine<kShortTileRows> affines[kSpans];
      JAXQ_UNROLL for (int span = 0; span < kSpans; ++span) {
        affines[span] = groups.at(column + span * kSpanColumns);
      }
      for (int part = 0; part < kParts; ++part) {
        Unpacked unpacked;
        unpack_bytes(weight, lines + part * kVectorBytes, unpacked);
        JAXQ_UNROLL for (int span = 0; span < kSpans; ++span) {
          unpacked.slopes[span] = affines[span].slopes[part];
          unpacked.intercepts[span] = affines[span].intercepts[part];
        }
        int token = 0;
        if constexpr (kTokens > 1 && kAbreast > 1) {
          for (; token + kAbreast <= tokens; token += kAbreast) {
            prefetch_tokens(blocks + token);
            add_block<kAbreast>(unpacked, blocks + token, part, sums.values + token);
          }
        }
#pragma GCC unroll 1
        for (; token < tokens; ++token) add_block<1>(unpacked, blocks + token, part, sums.values + token);
      }
      lines += kBits * kLineBytes;
      blocks += tokens;
    }
    sums.write(tile, tokens, y);
  }

  static void multiply(const Weight& weight, int64_t tile, const void* prepared, int tokens,
                       const Products& y) {
    // The form for one token gains too little on the rarer types to be worth its time to compile.
    constexpr bool kIsRare = kBits == 1 || kBits == 7 || (kHalves && (kBits == 5 || kBits == 8));
    constexpr int kFewest = kIsRare ? kMostTokens : 1;
    const auto form = tokens <= kFewest ? multiply_up_to<kFewest> : multiply_up_to<kMostTokens>;
    form(weight, tile, static_cast<const Block*>(prepared), tokens, y);
  }
};

}  // namespace
}  // namespace jaxq
