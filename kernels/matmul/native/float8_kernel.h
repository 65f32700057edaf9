// Short tiles of 8-bit floats times unrounded activations. The codes are widened by way of float16.
#pragma once

#include "float_kernel.h"

namespace jaxq {
namespace {

// The codes of each stream in one part of a line. An e4m3 NaN is read as a number.
template <Reading kReading>
JAXQ_INLINE void unpack_floats(const uint8_t* line, F32 (&streams)[kStreams]) {
  // The float16 with the sign, exponent and mantissa of each high byte.
  const auto as_float16 = [](U16 pairs) -> U16 {
    return kReading == Reading::kE5m2 ? pairs & 0xFF00 : U16(I16(pairs) >> 1) & 0xBF80;
  };
  const U16 pairs = separate_shorts(load<U32>(line));
  const U16 even = as_float16(pairs << 8), odd = as_float16(pairs);
  streams[0] = widen_float16<0>(even);
  streams[1] = widen_float16<0>(odd);
  streams[2] = widen_float16<1>(even);
  streams[3] = widen_float16<1>(odd);
}

template <Reading kReading>
class Float8Kernel {
 public:
  static Kernel describe(const Weight& weight) {
    return {kMostTokens, weight.blocks * sizeof(FloatBlock), copy_tokens, multiply};
  }

 private:
  // As many lines are unpacked at a time as leave registers for the sums.
  static constexpr int kLines = kVectorBytes == 64 ? 4 : 2;

  // `values` are the columns of each stream from `first` on. Each half of the block has its own slope.
  static JAXQ_INLINE F32 add_lines(F32 sum, const F32 (&values)[kLines][kStreams], const F32 (&slopes)[2],
                                   const FloatBlock& block, int first) {
    F32 dots[2];
    JAXQ_UNROLL for (int half = 0; half < 2; ++half) {
      F32& dot = dots[half];
      dot = values[0][2 * half] * block.quarters[2 * half][first];
      JAXQ_UNROLL for (int i = 1; i < 2 * kLines; ++i) {
        const int line = i / 2, stream = 2 * half + i % 2;
        dot = multiply_add(values[line][stream], splat(block.quarters[stream][first + line]), dot);
      }
    }
    return sum + multiply_add(dots[0], slopes[0], dots[1] * slopes[1]);
  }

  template <int kTokens>
  static void multiply_up_to(const Weight& weight, int64_t tile, const FloatBlock* blocks, int tokens,
                             const Products& y) {
    if (kTokens == 1) tokens = 1;
    Sums<kTokens, kShortTileRows> sums(tokens);
    Groups<kShortTileRows> groups(weight, tile);
    const uint8_t* lines = weight.codes + tile * weight.blocks * kStreamColumns * kLineBytes;
    for (int64_t column = 0; column < weight.columns; column += kBlockColumns) {
      prefetch_lines(lines, kStreamColumns);
      const Affine<kShortTileRows> affines[2] = {groups.at(column), groups.at(column + kBlockColumns / 2)};
      for (int part = 0; part < kParts; ++part) {
        const F32 slopes[2] = {affines[0].slopes[part], affines[1].slopes[part]};
#pragma GCC unroll 1
        for (int first = 0; first < kStreamColumns; first += kLines) {
          F32 values[kLines][kStreams];
          JAXQ_UNROLL for (int line = 0; line < kLines; ++line) {
            unpack_floats<kReading>(lines + (first + line) * kLineBytes + part * kVectorBytes, values[line]);
          }
          for (int token = 0; token < tokens; ++token) {
            F32& sum = sums.values[token][part];
            sum = add_lines(sum, values, slopes, blocks[token], first);
          }
        }
      }
      lines += kStreamColumns * kLineBytes;
      blocks += tokens;
    }
    sums.write(tile, tokens, y);
  }

  static void multiply(const Weight& weight, int64_t tile, const void* prepared, int tokens,
                       const Products& y) {
    const auto form = tokens == 1 ? multiply_up_to<1> : multiply_up_to<kMostTokens>;
    form(weight, tile, static_cast<const FloatBlock*>(prepared), tokens, y);
  }
};

// For activations that are bfloat16 values, as every 8-bit float is too: two products an instruction.
// Only AVX-512 has it, so a line is one vector.
template <Reading kReading>
class Bfloat16Kernel {
 public:
  static Kernel describe(const Weight& weight) {
    return {kMostTokens, weight.blocks * sizeof(Block), prepare, multiply};
  }

 private:
  // The sums wait for one another, so several tokens go side by side.
  static constexpr int kAbreast = 4;

  // One token's share of a block. Word `p` of a half has column `p` of each of its two streams.
  struct Block {
    uint32_t halves[2][kStreamColumns];
  };

  static void prepare(const Weight& weight, const float* const* x, int tokens, void* prepared) {
    for (int token = 0; token < tokens; ++token) {
      for (int64_t column = 0; column < weight.columns; column += kBlockColumns) {
        Block& block = static_cast<Block*>(prepared)[column / kBlockColumns * tokens + token];
        float spare[kBlockColumns];
        const float* values = padded(x[token] + column, weight.columns - column, spare);
        for (int half = 0; half < 2; ++half, values += 2 * kStreamColumns) {
          for (int p = 0; p < kStreamColumns; ++p) {
            block.halves[half][p] =
                load<uint32_t>(values + p) >> 16 | load<uint32_t>(values + kStreamColumns + p);
          }
        }
      }
    }
  }

  template <int kCount>
  static JAXQ_INLINE void add_block(const U32 (&pairs)[2][kStreamColumns], const F32 (&slopes)[2],
                                    const Block* blocks, F32 (*sums)[kParts]) {
    F32 dots[kCount][2] = {};
    JAXQ_UNROLL for (int p = 0; p < kStreamColumns; ++p) {
      JAXQ_UNROLL for (int i = 0; i < 2 * kCount; ++i) {
        add_bfloat16_dots(dots[i / 2][i % 2], pairs[i % 2][p], blocks[i / 2].halves[i % 2][p]);
      }
    }
    JAXQ_UNROLL for (int token = 0; token < kCount; ++token) {
      F32& sum = sums[token][0];
      sum = multiply_add(dots[token][1], slopes[1], multiply_add(dots[token][0], slopes[0], sum));
    }
  }

  static void multiply(const Weight& weight, int64_t tile, const void* prepared, int tokens,
                       const Products& y) {
    Sums<kMostTokens, kShortTileRows> sums(tokens);
    Groups<kShortTileRows> groups(weight, tile);
    const Block* blocks = static_cast<const Block*>(prepared);
    const uint8_t* lines = weight.codes + tile * weight.blocks * kStreamColumns * kLineBytes;
    for (int64_t column = 0; column < weight.columns; column += kBlockColumns) {
      prefetch_lines(lines, kStreamColumns);
      const F32 slopes[2] = {groups.at(column).slopes[0], groups.at(column + kBlockColumns / 2).slopes[0]};
      U32 pairs[2][kStreamColumns];
      JAXQ_UNROLL for (int p = 0; p < kStreamColumns; ++p) {
        F32 streams[kStreams];
        unpack_floats<kReading>(lines + p * kLineBytes, streams);
        pairs[0][p] = U32(streams[0]) >> 16 | U32(streams[1]);
        pairs[1][p] = U32(streams[2]) >> 16 | U32(streams[3]);
      }
      int token = 0;
      for (; token + kAbreast <= tokens; token += kAbreast) {
        add_block<kAbreast>(pairs, slopes, blocks + token, sums.values + token);
      }
#pragma GCC unroll 1
      for (; token < tokens; ++token) add_block<1>(pairs, slopes, blocks + token, sums.values + token);
      lines += kStreamColumns * kLineBytes;
      blocks += tokens;
    }
    sums.write(tile, tokens, y);
  }
};

}  // namespace
}  // namespace jaxq
