// Widens a tile or two of a compact weight into a thread's scratch, where they stay in the cache for the other kernels.
#pragma once

#include "codebook.h"
#include "tile.h"

namespace jaxq {
namespace {

// Multiplies fractions of 256, and gives the whole parts. `even` and `odd` are a vector's bytes, widened.
JAXQ_INLINE U32 leading_digits(U16& even, U16& odd, U16 base) {
  even *= base, odd *= base;
  const U32 digits = U32(even >> 8 | (odd & 0xFF00));
  even &= 0xFF, odd &= 0xFF;
  return digits;
}

// Gives five lines of 2-bit codes for every four. A digit's code is one more than itself.
void widen_trits(const Weight& weight, const uint8_t*, const uint8_t* lines, uint8_t* wide) {
  static constexpr uint8_t kLowPairs[16] = {0x5, 0x9, 0xD, 0x6, 0xA, 0xE, 0x7, 0xB, 0xF};
  static constexpr uint8_t kHighPairs[16] = {0x50, 0x90, 0xD0, 0x60, 0xA0, 0xE0, 0x70, 0xB0, 0xF0};
  // GCC would multiply by a constant in two steps.
  U16 nine = U16{} + 9, three = U16{} + 3;
  settle(nine), settle(three);
  int64_t left = weight.blocks * weight.bits;
  for (; left >= kTernaryLines; left -= kTernaryLines) {
    prefetch_lines(lines, kTernaryLines - 1);
    for (int part = 0; part < kLineBytes; part += kVectorBytes) {
      U32 fifth = splat(0x55 * kEachByte);
      JAXQ_UNROLL for (int line = 0; line < kTernaryLines - 1; ++line) {
        const U16 fractions = load<U16>(lines + line * kLineBytes + part);
        U16 even = fractions & 0xFF, odd = fractions >> 8;
        const U8 low = look_up(kLowPairs, leading_digits(even, odd, nine));
        store(wide + line * kLineBytes + part, low | look_up(kHighPairs, leading_digits(even, odd, nine)));
        fifth += leading_digits(even, odd, three) << 2 * line;
      }
      store(wide + (kTernaryLines - 1) * kLineBytes + part, fifth);
    }
    lines += (kTernaryLines - 1) * kLineBytes;
    wide += kTernaryLines * kLineBytes;
  }
  std::memcpy(wide, lines, left * kLineBytes);
}

// `scales` have been widened already.
using WidenCodes = void(const Weight& weight, const uint8_t* scales, const uint8_t* lines, uint8_t* wide);

template <int kSize, int kIndexBits, int kFlipBits>
WidenCodes* if_codebook(const Weight& weight, WidenCodes* otherwise) {
  using Book = Codebook<kSize, kIndexBits, kFlipBits>;
  const CompactForm& form = weight.compact.form;
  const bool fits = form.vector_size == kSize && form.index_bits == kIndexBits && form.flip_bits == kFlipBits;
  return fits && weight.bits == Book::kWideBits ? Book::widen : otherwise;
}

// Null for codes that are stored as they are multiplied, and for those that nothing here reads.
WidenCodes* code_widening(const Weight& weight) {
  WidenCodes* found = weight.compact.form.is_ternary ? widen_trits : nullptr;
  found = if_codebook<8, 11, 0>(weight, found);  // IQ1_S
  found = if_codebook<8, 11, 1>(weight, found);  // IQ1_M
  found = if_codebook<8, 8, 7>(weight, found);   // IQ2_XXS
  found = if_codebook<8, 9, 7>(weight, found);   // IQ2_XS
  found = if_codebook<8, 10, 8>(weight, found);  // IQ2_S
  found = if_codebook<4, 8, 7>(weight, found);   // IQ3_XXS
  return if_codebook<4, 9, 8>(weight, found);    // IQ3_S
}

bool can_widen(const Weight& weight) { return !weight.compact.form.vector_size || code_widening(weight); }

// Writes one tile's `count` int8 factors. The first half are in the bytes' low four bits.
void widen_nibbles(const Factors& factors, const Nibbles& nibbles, int64_t tile, int64_t count, uint8_t* wide) {
  uint8_t values[16];
  for (int nibble = 0; nibble < 16; ++nibble) values[nibble] = nibbles.first + nibble * nibbles.step;
  const int64_t half = count / 2;
  const uint8_t* const stored = static_cast<const uint8_t*>(factors.values) + tile * half;
  for (int64_t byte = 0; byte < half; byte += kVectorBytes) {
    prefetch(stored + byte, 2 * half);
    const U32 pairs = load<U32>(stored + byte);
    store(wide + byte, look_up(values, pairs & 15 * kEachByte));
    store(wide + half + byte, look_up(values, pairs >> 4 & 15 * kEachByte));
  }
}

Factors skip(const Factors& factors, int64_t count) {
  if (!factors.values) return factors;
  return {static_cast<const uint8_t*>(factors.values) + count * factor_bytes(factors.type), factors.type};
}

// A weight that has only these tiles. It lasts until the thread widens others.
Weight widen_tiles(const Weight& weight, int64_t first, int tiles) {
  const int64_t groups = weight.groups * kShortTileRows, super_groups = weight.super_groups * kShortTileRows;
  const int64_t code_bytes = weight.blocks * weight.bits * kLineBytes;
  // The kernels prefetch as much again past the end, which is slow where no memory is mapped.
  uint8_t* const codes = tile_scratch(2 * tiles * (code_bytes + 2 * groups));
  uint8_t *const scales = codes + tiles * code_bytes, *const biases = scales + tiles * groups;

  const auto widen_factors = [&](const Factors& factors, const Nibbles& nibbles, uint8_t* wide) {
    if (!factors.values || factor_bytes(factors.type) > 1) return skip(factors, first * groups);
    for (int tile = 0; tile < tiles; ++tile) widen_nibbles(factors, nibbles, first + tile, groups, wide + tile * groups);
    return Factors{wide, FactorType::kInt8};
  };
  Weight wide = weight;
  wide.compact = {};
  wide.scales = widen_factors(weight.scales, weight.compact.form.scales, scales);
  wide.biases = widen_factors(weight.biases, weight.compact.form.biases, biases);
  wide.super_scales = skip(weight.super_scales, first * super_groups);
  wide.super_biases = skip(weight.super_biases, first * super_groups);
  const int64_t stored_bytes = weight.compact.tile_lines * kLineBytes;
  wide.codes = weight.codes + first * stored_bytes;
  if (WidenCodes* const widen_codes = code_widening(weight)) {
    for (int tile = 0; tile < tiles; ++tile) {
      widen_codes(weight, scales + tile * groups, wide.codes + tile * stored_bytes, codes + tile * code_bytes);
    }
    wide.codes = codes;
  }
  return wide;
}

}  // namespace
}  // namespace jaxq
