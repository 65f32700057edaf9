// What the handler and the kernels share. `cpu.py` makes the layouts described here.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/native/instruction_sets.h"

namespace jaxq {

// Codes are stored in lines: one 32-bit word for each of 16 rows. Each of a word's four bytes belongs to
// a stream of eight consecutive codes, which goes on in the same byte of the next `bits - 1` lines.
constexpr int kLineBytes = 64;
constexpr int kLineRows = 16;
constexpr int kStreams = 4;
constexpr int kStreamColumns = 8;

// Rows are padded to whole blocks.
constexpr int kBlockColumns = kStreams * kStreamColumns;

// In a short tile a word's streams are the four quarters of one row's block. In a tall tile, which holds
// codes of one or two bits, they are the same columns of four rows, 16 apart.
constexpr int kShortTileRows = kLineRows;
constexpr int kTallTileRows = kStreams * kLineRows;

// The most tokens that any kernel takes at a time.
constexpr int kMostTokens = 64;

// A table has up to this many levels.
constexpr int kTableLevels = 16;

enum class FactorType { kAbsent, kFloat32, kFloat16, kBfloat16, kInt8, kUint8, kE8m0, kE4m3 };

static constexpr int64_t factor_bytes(FactorType type) {
  if (type == FactorType::kFloat32) return 4;
  return type == FactorType::kFloat16 || type == FactorType::kBfloat16 ? 2 : 1;
}

// Scales, biases or zeros, `[tiles, groups, tile_rows]`.
struct Factors {
  const void* values = nullptr;
  FactorType type = FactorType::kAbsent;
};

// How a code `c` is read as a number `n`. `cpu.py` mirrors the three enumerations here.
enum class Reading {
  kInteger,     // `c` itself
  kByteTable,   // `table[c]`, a whole number below 2^8
  kShortTable,  // the same, below 2^16
  kFloatTable,  // `table[c]`
  kE4m3,        // the float16 with the same sign, exponent and mantissa
  kE5m2,
};

// Sixteen evenly spaced numbers, of which four bits choose one.
struct Nibbles {
  int32_t first, step;
};

// How a compact weight is stored: see `weights/compact.py` and `weights/narrowing.py`. It has a codebook if
// its vectors have a size, and then or without one the lower of two levels of scale is in nibbles.
struct CompactForm {
  int32_t is_ternary, vector_size, index_bits, flip_bits;
  Nibbles scales, biases;
};

// A codebook's fields cover this many blocks. Five lines of ternary codes are stored in four.
constexpr int kFieldBlocks = 8;
constexpr int kTernaryLines = 5;

// The other members of a compact weight describe its tiles as they are once they have been widened.
struct Compact {
  int64_t tile_lines;  // of codes as they are stored, and zero in a weight that is not compact
  CompactForm form;
  const void* entries;  // the codebook's, of 16 bits
};

// A code that is read as `n` stands for `(step * n - offset - zero) * scale + bias`.
struct Weight {
  const uint8_t* codes;
  Factors scales, biases, super_scales, super_biases, zeros;
  int64_t columns, blocks, groups, group_size, super_groups, super_group_size;
  int tile_rows, bits;
  Reading reading;
  float step, offset;
  float table[kTableLevels];
  uint8_t table_bytes[2][kTableLevels];  // the low and the high bytes of a table of whole numbers
  Compact compact;
};

// Where the products with rows `[first_row, first_row + rows)` go: an array for each token.
struct Products {
  float* const* tokens;
  int64_t first_row, rows;
};

// The transposed product takes tokens in panels of this many, and gives a strip of so many columns at a time.
constexpr int kPanelTokens = 32;
constexpr int kStripColumns = 3 * kBlockColumns;
// So many rows of a strip are unpacked at a time. Their padding keeps them in different sets of the cache.
constexpr int kSlabRows = 128;
constexpr int kSlabStride = kSlabRows + kLineRows;

// `panels` is `[count, rows, kPanelTokens]`, where the rows are padded to whole tiles. `sums` is
// `[count, kStripColumns, kPanelTokens]`, and `slab` has room for `[kStripColumns, kSlabStride]`.
struct Strip {
  const float* panels;
  int64_t count, rows, first_column;
  float *sums, *slab;
};

// A way to multiply. Each token's arithmetic is the same however many are given at a time.
struct Kernel {
  int most_tokens;
  size_t prepared_bytes_per_token;
  // Puts the tokens' inputs in the form that `multiply` reads. `prepared` is aligned to a line.
  void (*prepare)(const Weight& weight, const float* const* x, int tokens, void* prepared);
  // Writes the products with those rows that `y` has, of `tiles` tiles from this one on.
  void (*multiply)(const Weight& weight, int64_t tile, const void* prepared, int tokens, const Products& y);
  // Writes the strip's products with the weight's columns. Only some kernels in floats have it.
  void (*multiply_transposed)(const Weight& weight, const Strip& strip) = nullptr;
  int tiles = 1;
};

// What a kernel does with the activations.
enum class Arithmetic {
  kFloat,
  kInt8,
  kInt8Dots,  // by dot products of four bytes, which the CPU must have: VNNI, or ARM's
  kBfloat16,  // by AVX-512's dot products of two bfloat16, likewise. Each activation must be one
};

// This thread's room for a widened tile, aligned to a line.
uint8_t* tile_scratch(size_t bytes);

// `kernels.cc`, compiled once for each instruction set. `multiply` is null if no kernel reads the weight.
// One that is for a `lone` token takes no more.
using ChooseKernel = Kernel(const Weight& weight, Arithmetic arithmetic, bool lone);
ChooseKernel JAXQ_KERNELS;

}  // namespace jaxq
