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
    Groups groups(weight, tile);
    const Block* blocks = static_cast<const Block*>(prepared);
    const uint8_t* lines = weight.codes + tile * weight.blocks * kBlockLines * kLineBytes;
    for (int64_t column = 0; column < weight.columns; column += kBlockColumns) {
      prefetch_lines(lines, kBlockLines);
      for (int quarter = 0; quarter < kStreams; ++quarter) {
        groups.seek(column + quarter * kStreamColumns);
        for (int vector = 0; vector < kTileRows / kLanes; ++vector) {
          const uint8_t* part = lines + (kTall ? quarter * kLineBytes : 0) + vector % kParts * kVectorBytes;
          const int stream = kTall ? vector / kParts : quarter;
          const Affine affine = groups.affine(vector * kLanes);
          F32 values[kStreamColumns];
#pragma GCC unroll 8
          for (int p = 0; p < kStreamColumns; ++p) {
            const U32 codes = unpack<kBits>(part, p) >> splat(8u * stream) & 0xFF;
            values[p] = multiply_add(to_float(I32(codes)), affine.slope, affine.intercept);
          }
          for (int token = 0; token < tokens; ++token) {
            const float* x = blocks[token].quarters[quarter];
            F32 dot = values[0] * x[0];
            for (int p = 1; p < kStreamColumns; ++p) dot = multiply_add(values[p], splat(x[p]), dot);
            sums.values[token][vector] += dot;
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
