// Short tiles of 8-bit floats times activations in float32. The codes are widened by way of float16.
#pragma once

#include "float_kernel.h"

namespace jaxq {
namespace {

template <Reading kReading>
class Float8Kernel {
 public:
  static Kernel describe(const Weight& weight) {
    return {kMostTokens, weight.blocks * sizeof(FloatBlock), copy_tokens, multiply};
  }

 private:
  // As many lines are unpacked at a time as leave registers for the sums.
  static constexpr int kLines = kVectorBytes == 64 ? 4 : 2;

  // The float16 with the sign, exponent and mantissa of each high byte. An e4m3 NaN is read as a number.
  static JAXQ_INLINE U16 as_float16(U16 pairs) {
    return kReading == Reading::kE5m2 ? pairs & 0xFF00 : U16(I16(pairs) >> 1) & 0xBF80;
  }

  static JAXQ_INLINE void unpack_line(const uint8_t* line, F32 (&streams)[kStreams]) {
    const U16 pairs = separate_shorts(load<U32>(line));
    const U16 even = as_float16(pairs << 8), odd = as_float16(pairs);
    streams[0] = widen_float16<0>(even);
    streams[1] = widen_float16<0>(odd);
    streams[2] = widen_float16<1>(even);
    streams[3] = widen_float16<1>(odd);
  }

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
            unpack_line(lines + (first + line) * kLineBytes + part * kVectorBytes, values[line]);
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

  static void multiply(const Weight& weight, int64_t tile, const void* prepared, int tokens, const Products& y) {
    const auto form = tokens == 1 ? multiply_up_to<1> : multiply_up_to<kMostTokens>;
    form(weight, tile, static_cast<const FloatBlock*>(prepared), tokens, y);
  }
};

}  // namespace
}  // namespace jaxq
