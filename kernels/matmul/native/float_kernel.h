// Either kind of tile times activations as they are, in float32.
#pragma once

#include "activations.h"
#include "tile.h"

namespace jaxq {
namespace {

template <int kBits, int kTileRows>
class FloatKernel {
 public:
  static Kernel describe(const Weight& weight) {
    return {kMostTokens, weight.blocks * sizeof(Block), prepare, multiply};
  }

 private:
  static constexpr int kMostTokens = 32;
  static constexpr bool kTall = kTileRows == kTallTileRows;
  static constexpr int kBlockLines = kBits * kTileRows / kLineRows;

  // One token's share of a block. They are prepared as `[blocks, tokens]`.
  struct Block {
    float quarters[kStreams][kStreamColumns];
  };

  static void prepare(const Weight& weight, const float* x, int tokens, void* prepared) {
    float* copy = static_cast<float*>(prepared);
    for (int64_t column = 0; column < weight.columns; column += kBlockColumns) {
      for (int token = 0; token < tokens; ++token, copy += kBlockColumns) {
        copy_padded<kBlockColumns>(x + token * weight.columns + column, weight.columns - column, copy);
      }
    }
  }

  // One stream is unpacked into registers at a time, and all tokens pass it.
  static void multiply(const Weight& weight, int64_t tile, const void* prepared, int tokens, float* y) {
    Sums<kMostTokens, kTileRows> sums(tokens);
    Groups<kTileRows> groups(weight, tile);
    const Block* blocks = static_cast<const Block*>(prepared);
    const uint8_t* lines = weight.codes + tile * weight.blocks * kBlockLines * kLineBytes;
    for (int64_t column = 0; column < weight.columns; column += kBlockColumns) {
      prefetch_lines(lines, kBlockLines);
      Affine<kTileRows> affine;
      for (int quarter = 0; quarter < kStreams; ++quarter) {
        if (quarter % 2 == 0) affine = groups.at(column + quarter * kStreamColumns);
        for (int vector = 0; vector < kTileRows / kLanes; ++vector) {
          const uint8_t* part = lines + (kTall ? quarter * kLineBytes : 0) + vector % kParts * kVectorBytes;
          const int stream = kTall ? vector / kParts : quarter;
          F32 values[kStreamColumns];
    JAXQ_UNROLL for (int p = 0; p < kStreamColumns; ++p) {
            const U32 codes = unpack<kBits, 1>(part, p, 8 * stream);
            values[p] = multiply_add(to_float(I32(codes)), affine.slopes[vector], affine.intercepts[vector]);
          }
          for (int token = 0; token < tokens; ++token) {
            const float* x = blocks[token].quarters[quarter];
            // Two short chains of additions, which the CPU overlaps better than one long one.
            F32 dots[2] = {values[0] * x[0], values[1] * x[1]};
            JAXQ_UNROLL for (int p = 2; p < kStreamColumns; ++p) {
              dots[p % 2] = multiply_add(values[p], splat(x[p]), dots[p % 2]);
            }
            sums.values[token][vector] += dots[0] + dots[1];
          }
        }
      }
      lines += kBlockLines * kLineBytes;
      blocks += tokens;
    }
    sums.write(weight, tile, tokens, y);
  }
};

}  // namespace
}  // namespace jaxq
