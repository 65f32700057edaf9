// Short tiles times activations rounded to int8, with a scale for each block.
#pragma once

#include "activations.h"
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

template <int kSpans, bool kBoundPairs>
void round_tokens(const Weight& weight, const float* x, int tokens, void* prepared) {
  for (int token = 0; token < tokens; ++token, x += weight.columns) {
    for (int64_t block = 0; block < weight.blocks; ++block) {
      float values[kBlockColumns];
      copy_padded<kBlockColumns>(x + block * kBlockColumns, weight.columns - block * kBlockColumns, values);
      round_block<kSpans, kBoundPairs>(values,
                                       static_cast<RoundedBlock<kSpans>*>(prepared)[block * tokens + token]);
    }
  }
}

// With `kHalves`, groups may end in the middle of a block.
template <int kBits, bool kHalves>
class IntegerKernel {
 public:
  static Kernel describe(const Weight& weight) {
    return {kMostTokens, weight.blocks * sizeof(Block), round_tokens<kSpans, kBits == 8>, multiply};
  }

 private:
  static constexpr int kMostTokens = 32;
  static constexpr int kSpans = kHalves ? 2 : 1;
  static constexpr int kSpanColumns = kBlockColumns / kSpans;
  // How many results of `dot_bytes` can be summed in 16 bits.
  static constexpr int kRun = kBits <= 4 ? 8 : kBits <= 6 ? 128 >> kBits : 1;

  using Block = RoundedBlock<kSpans>;

  static JAXQ_INLINE F32 add_block(F32 sum, const U32* codes, const Affine<kShortTileRows>* affines, int part,
                                   const Block& block) {
    I32 dots[kSpans] = {};
    JAXQ_UNROLL for (int first = 0; first < kStreamColumns; first += kRun) {
      I16 run = {};
      JAXQ_UNROLL for (int p = first; p < first + kRun; ++p) {
        run += dot_bytes(codes[p], splat(block.levels[p]));
        settle(run);
      }
      if constexpr (kHalves) {
        dots[0] += low_shorts(run);
        dots[1] += high_shorts(run);
      } else {
        dots[0] += dot_shorts(run, I16{} + 1);
        settle(dots[0]);
      }
    }
    JAXQ_UNROLL for (int span = 0; span < kSpans; ++span) {
      sum = multiply_add(affines[span].intercepts[part], splat(block.sums[span]), sum);
      sum = multiply_add(to_float(dots[span]), affines[span].slopes[part] * block.scale, sum);
    }
    return sum;
  }

  // A block is unpacked into registers once, and all tokens pass it. One token's sums stay in registers.
  template <int kTokens>
  static void multiply_up_to(const Weight& weight, int64_t tile, const Block* blocks, int tokens, float* y) {
    if (kTokens == 1) tokens = 1;
    Sums<kTokens, kShortTileRows> sums(tokens);
    Groups<kShortTileRows> groups(weight, tile);
    const uint8_t* lines = weight.codes + tile * weight.blocks * kBits * kLineBytes;
    for (int64_t column = 0; column < weight.columns; column += kBlockColumns) {
      prefetch_lines(lines, kBits);
      Affine<kShortTileRows> affines[kSpans];
      JAXQ_UNROLL for (int span = 0; span < kSpans; ++span) affines[span] = groups.at(column + span * kSpanColumns);
      for (int part = 0; part < kParts; ++part) {
        U32 codes[kStreamColumns];
        JAXQ_UNROLL for (int p = 0; p < kStreamColumns; ++p) codes[p] = unpack<kBits>(lines + part * kVectorBytes, p);
        for (int token = 0; token < tokens; ++token) {
          F32& sum = sums.values[token][part];
          sum = add_block(sum, codes, affines, part, blocks[token]);
        }
      }
      lines += kBits * kLineBytes;
      blocks += tokens;
    }
    sums.write(weight, tile, tokens, y);
  }

  static void multiply(const Weight& weight, int64_t tile, const void* prepared, int tokens, float* y) {
    // The form for one token gains too little on the rarer types to be worth its time to compile.
    constexpr int kFewest = !kHalves && (kBits == 2 || kBits == 4 || kBits == 8) ? 1 : kMostTokens;
    const auto form = tokens <= kFewest ? multiply_up_to<kFewest> : multiply_up_to<kMostTokens>;
    form(weight, tile, static_cast<const Block*>(prepared), tokens, y);
  }
};

}  // namespace
}  // namespace jaxq
