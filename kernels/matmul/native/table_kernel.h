// Tall tiles of one-bit codes, by table look-up.
//
// Four activations have 16 signed sums. These are rounded to bytes, and one byte shuffle then applies four
// columns to a whole vector of rows. Rounding each sum once, not its four terms, halves the error, which
// pays for a scale that covers up to 128 columns in place of 32.
#pragma once

#include "activations.h"
#include "tile.h"

namespace jaxq {
namespace {

// A span is the columns that share a scale of the activations. It lies within one group.
template <int kSpanColumns>
class TableKernel {
 public:
  static Kernel describe(const Weight& weight) {
    const int64_t spans = (weight.columns + kSpanColumns - 1) / kSpanColumns;
    return {kMostTokens, spans * sizeof(Span), prepare, multiply};
  }

 private:
  static constexpr int kMostTokens = 16;
  static constexpr int kTokensInRegisters = 4;
  static constexpr int kSpanLines = kSpanColumns / kStreamColumns;
  static constexpr int kZeroEntry = 128;

  // One token's share of a span. They are prepared as `[spans, tokens]`.
  struct alignas(16) Span {
    uint8_t tables[kSpanColumns / 4][16];  // bit `i` of the index is set where activation `i` is added
    float scale;
    float sum;
  };

  using TileSums = Sums<kMostTokens, kTallTileRows>;

  // Every four lanes hold one table's activations, and become its 16 entries.
  static JAXQ_INLINE U32 make_tables(F32 x) {
    F32 third_sign, fourth_sign;
    for (int lane = 0; lane < kLanes; ++lane) {
      third_sign[lane] = lane & 1 ? 1 : -1;
      fourth_sign[lane] = lane & 2 ? 1 : -1;
    }
    const F32 rest = multiply_add(spread<2>(x), third_sign, spread<3>(x) * fourth_sign);
    const F32 sum = spread<0>(x) + spread<1>(x), difference = spread<0>(x) - spread<1>(x);
    constexpr float kToEntry = kRounder + kZeroEntry;
    return (U32(rest - sum + kToEntry) & 0xFF) | U32(rest + difference + kToEntry) << 8 |
           U32(rest - difference + kToEntry) << 16 | U32(rest + sum + kToEntry) << 24;
  }

  static JAXQ_INLINE void make_span(const float* x, Span& span) {
    I32 largest_entries = {};
    F32 sums = {};
    for (int i = 0; i < kSpanColumns; i += kLanes) {
      const F32 sizes = F32(load<U32>(x + i) & 0x7FFFFFFF);
      const F32 entries = (spread<0>(sizes) + spread<1>(sizes)) + (spread<2>(sizes) + spread<3>(sizes));
      const I32 is_larger = I32(entries) > largest_entries;
      largest_entries = (I32(entries) & is_larger) | (largest_entries & ~is_larger);
      sums += load<F32>(x + i);
    }
    int32_t largest = 0;
    span.sum = 0;
    for (int lane = 0; lane < kLanes; lane += 4) {
      largest = larger(largest, largest_entries[lane]);
      span.sum += (sums[lane] + sums[lane + 1]) + (sums[lane + 2] + sums[lane + 3]);
    }
    span.scale = scale_for(largest) * kSumMargin;
    const float reciprocal = 1 / span.scale;
    for (int i = 0; i < kSpanColumns; i += kLanes) {
      const U32 tables = make_tables(load<F32>(x + i) * reciprocal);
      std::memcpy(span.tables + i / 4, &tables, sizeof tables);
    }
  }

  static void prepare(const Weight& weight, const float* x, int tokens, void* prepared) {
    for (int token = 0; token < tokens; ++token, x += weight.columns) {
      for (int64_t column = 0; column < weight.columns; column += kSpanColumns) {
        float values[kSpanColumns];
        copy_padded<kSpanColumns>(x + column, weight.columns - column, values);
        make_span(values, static_cast<Span*>(prepared)[column / kSpanColumns * tokens + token]);
      }
    }
  }

  // Adds a span for `kTokens` tokens from `first` on. Here `affines` apply to signs, not to codes.
  template <int kTokens>
  static JAXQ_INLINE void add_span(const uint8_t* lines, const Affine* affines, const Span* spans, int first,
                                   TileSums& sums) {
    for (int part = 0; part < kParts; ++part) {
      // Entries are summed two at a time as 16-bit numbers, and the upper ones also alone: that is cheaper
      // than widening both. The starting values take away the entries' offset.
      constexpr uint16_t kStart = uint16_t(-kZeroEntry * kSpanColumns / 4);
      U16 pairs[kTokens], uppers[kTokens];
      for (int t = 0; t < kTokens; ++t) {
        pairs[t] = U16{} + uint16_t(kStart * 0x101);
        uppers[t] = U16{} + kStart;
      }
#pragma GCC unroll 1
      for (int line = 0; line < kSpanLines; ++line) {
        if (kTokens == 1) prefetch_lines(lines + line * kLineBytes, 1);
        const U32 codes = load<U32>(lines + line * kLineBytes + part * kVectorBytes);
        const U32 low = codes & 0x0F0F0F0F, high = codes >> 4 & 0x0F0F0F0F;
        for (int t = 0; t < kTokens; ++t) {
          const U16 a = look_up(spans[first + t].tables[2 * line], low);
          const U16 b = look_up(spans[first + t].tables[2 * line + 1], high);
          pairs[t] += a + b;
          uppers[t] += (a >> 8) + (b >> 8);
        }
      }
#pragma GCC unroll 4
      for (int t = 0; t < kTokens; ++t) {
        const I16 even = I16(pairs[t] - (uppers[t] << 8)), odd = I16(uppers[t]);
        const I32 dots[kStreams] = {low_shorts(even), low_shorts(odd), high_shorts(even), high_shorts(odd)};
        const F32 scale = splat(spans[first + t].scale), total = splat(spans[first + t].sum);
        for (int stream = 0; stream < kStreams; ++stream) {
          const Affine& affine = affines[stream * kParts + part];
          F32& sum = sums.values[first + t][stream * kParts + part];
          sum = multiply_add(to_float(dots[stream]), affine.slope * scale,
                             multiply_add(affine.intercept, total, sum));
        }
      }
    }
  }

  static void multiply(const Weight& weight, int64_t tile, const void* prepared, int tokens, float* y) {
    TileSums sums(tokens);
    Groups groups(weight, tile);
    const Span* spans = static_cast<const Span*>(prepared);
    const uint8_t* lines = weight.codes + tile * weight.blocks * kStreams * kLineBytes;
    for (int64_t column = 0; column < weight.columns; column += kSpanColumns) {
      groups.seek(column);
      Affine affines[kTallTileRows / kLanes];
      for (int vector = 0; vector < kTallTileRows / kLanes; ++vector) {
        const Affine of_codes = groups.affine(vector * kLanes);
        const F32 half = of_codes.slope * 0.5f;
        affines[vector] = {half, of_codes.intercept + half};
      }
      int token = 0;
      if (tokens % kTokensInRegisters == 0) prefetch_lines(lines, kSpanLines);
      for (; token + kTokensInRegisters <= tokens; token += kTokensInRegisters) {
        add_span<kTokensInRegisters>(lines, affines, spans, token, sums);
      }
      for (; token < tokens; ++token) add_span<1>(lines, affines, spans, token, sums);
      lines += kSpanLines * kLineBytes;
      spans += tokens;
    }
    sums.write(weight, tile, tokens, y);
  }
};

}  // namespace
}  // namespace jaxq
