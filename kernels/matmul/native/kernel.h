// What the handler and the kernels share. `cpu.py` makes the layouts described here.
#pragma once

#include <cstddef>
#include <cstdint>

namespace jaxq {

// Codes are stored in lines: one 32-bit word for each of 16 rows. Each of a word's four bytes belongs to
// a stream of eight consecutive codes, which goes on in the same byte of the next `bits - 1` lines.
constexpr int kLineBytes = 64;
constexpr int kLineRows = 16;
constexpr int kStreams = 4;
constexpr int kStreamColumns = 8;

// Rows are padded to whole blocks.
constexpr int kBlockColumns = kStreams * kStreamColumns;
constexpr int kSuperGroupColumns = 256;

// In a short tile a word's streams are the four quarters of one row's block. In a tall tile, which holds
// one-bit codes, they are the same columns of four rows, 16 apart.
constexpr int kShortTileRows = kLineRows;
constexpr int kTallTileRows = kStreams * kLineRows;

enum class FactorType { kAbsent, kFloat32, kFloat16, kBfloat16, kInt8 };

// Scales or biases, `[tiles, groups, tile_rows]`.
struct Factors {
  const void* values = nullptr;
  FactorType type = FactorType::kAbsent;
};

// A code `c` stands for `(step * c - offset) * scale + bias`.
struct Weight {
  const uint8_t* codes;
  Factors scales, biases, super_scales, super_biases;
  int64_t rows, columns, blocks, groups, group_size;
  int tile_rows, bits;
  float step, offset;
};

// A way to multiply. Each token's arithmetic is the same however many are given at a time.
struct Kernel {
  int most_tokens;
  size_t prepared_bytes_per_token;
  // Puts `x` `[tokens, columns]` in the form that `multiply` reads. `prepared` is aligned to a line.
  void (*prepare)(const Weight& weight, const float* x, int tokens, void* prepared);
  // Writes one tile's columns of `y` `[tokens, rows]`.
  void (*multiply)(const Weight& weight, int64_t tile, const void* prepared, int tokens, float* y);
};

// `kernels.cc`, compiled once for each instruction set.
Kernel portable_kernel(const Weight& weight, bool round_activations);
Kernel avx2_kernel(const Weight& weight, bool round_activations);
Kernel avx512_kernel(const Weight& weight, bool round_activations);

}  // namespace jaxq
