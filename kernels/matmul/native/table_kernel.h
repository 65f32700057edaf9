// Tall tiles of one-bit codes, by table look-up.
//
// Four activations have 16 signed sums. These are rounded to bytes, and one byte shuffle then applies four
// columns to a whole vector of rows. Rounding each sum once, not its four terms, halves the error, which
// pays for a scale that covers up to 128 columns in place of 32.
#pragma once

#include "activations.h"
#include "groups.h"
#include "tile.h"

namespace jaxq {
namespace {

// A span is the columns that share a scale of the activations. It lies within one group.
template <int kSpanColumns>
class TableKernel {
 public:
  static Kernel describe(const Weight& weight) {
    const int64_t spans = (weight.columns + kSpanColumns - 1) / kSpanColumns;
    return {kBatchTokens, spans * sizeof(Span), prepare, multiply};
  }

 private:
  static constexpr int kBatchTokens = 16;
  static constexpr int kTables = kSpanColumns / 4;
  static constexpr int kSpanLines = kSpanColumns / kStreamColumns;
  static constexpr int kZeroEntry = 128;

  // One token's share of a span. They are prepared as `[spans, tokens]`.
  struct alignas(16) Span {
    uint8_t tables[kTables][16];  // bit `i` of the index is set where activation `i` is added
    float scale;                  // for codes of -1/2 and 1/2
    float sum;
  };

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
    const float scale = scale_for(largest) * kSumMargin, reciprocal = 1 / scale;
    span.scale = scale / 2;
    for (int i = 0; i < kSpanColumns; i += kLanes) {
      const U32 tables = make_tables(load<F32>(x + i) * reciprocal);
      std::memcpy(span.tables + i / 4, &tables, sizeof tables);
    }
  }

  static void prepare(const Weight& weight, const float* const* x, int tokens, void* prepared) {
    for (int token = 0; token < tokens; ++token) {
      for (int64_t column = 0; column < weight.columns; column += kSpanColumns) {
        float spare[kSpanColumns];
        const float* values = padded(x[token] + column, weight.columns - column, spare);
        make_span(values, static_cast<Span*>(prepared)[column / kSpanColumns * tokens + token]);
      }
    }
  }

  // Adds `kCount` tables' entries to `wrapped`, and returns their mean, too high by up to a half for each
  // halving.
  template <int kCount, typename Indices>
  static JAXQ_INLINE U8 mean_entry(const Span& span, int first, Indices indices, U8& wrapped) {
    if constexpr (kCount == 1) {
      const U8 entries = look_up(span.tables[first], indices(first));
      wrapped += entries;
      settle(wrapped);
      return entries;
    } else {
      const U8 earlier = mean_entry<kCount / 2>(span, first, indices, wrapped);
      U8 mean = average(earlier, mean_entry<kCount / 2>(span, first + kCount / 2, indices, wrapped));
      settle(mean);
      return mean;
    }
  }

  // Entries are summed without widening them. Their mean gives the sum to within 80, and their sum modulo 256
  // then gives it exactly.
  template <typename Indices>
  static JAXQ_INLINE void add_span(const Span& span, Indices indices, const Affine<kTallTileRows>& affine,
                                   int part, F32* sums) {
    U8 wrapped = {};
    const U8 mean = mean_entry<kTables>(span, 0, indices, wrapped) - kZeroEntry;
    const U8 remainder = wrapped - U8(U32(mean) * kTables & uint8_t(0xFF * kTables) * kEachByte);
    JAXQ_UNROLL for (int odd = 0; odd < 2; ++odd) {
      const uint32_t pick = 0x00010001 << 8 * odd;
      const I16 pair = dot_bytes(splat(pick * kTables), U32(mean)) + dot_bytes(splat(pick), U32(remainder));
      JAXQ_UNROLL for (int high = 0; high < 2; ++high) {
        const int vector = (2 * high + odd) * kParts + part;
        const F32 dot = to_float(high ? high_shorts(pair) : low_shorts(pair));
        const F32 sum = multiply_add(affine.intercepts[vector], splat(span.sum), sums[vector]);
        sums[vector] = multiply_add(dot, affine.slopes[vector] * span.scale, sum);
      }
    }
  }

  // One token takes its indices straight from the codes. Several share them.
  template <int kTokens>
  static void multiply_up_to(const Weight& weight, int64_t tile, const Span* spans, int tokens,
                             const Products& y) {
    if (kTokens == 1) tokens = 1;
    Sums<kTokens, kTallTileRows> sums(tokens);
    Groups<kTallTileRows> groups(weight, tile, 0.5f);
    const uint8_t* lines = weight.codes + tile * weight.blocks * kStreams * kLineBytes;
    for (int64_t column = 0; column < weight.columns; column += kSpanColumns) {
      const Affine<kTallTileRows> affine = groups.at(column);
      for (int part = 0; part < kParts; ++part) {
        const auto unpack_indices = [&](int table) {
          if (table % (2 * kParts) == 0) prefetch_lines(lines + (table / 2 + part) * kLineBytes, 1);
          return unpack<4>(lines + part * kVectorBytes, table);
        };
        if constexpr (kTokens == 1) {
          add_span(spans[0], unpack_indices, affine, part, sums.values[0]);
        } else {
          U32 indices[kTables];
          JAXQ_UNROLL for (int table = 0; table < kTables; ++table) indices[table] = unpack_indices(table);
          for (int token = 0; token < tokens; ++token) {
            add_span(
                spans[token], [&](int table) { return indices[table]; }, affine, part, sums.values[token]);
          }
        }
      }
      lines += kSpanLines * kLineBytes;
      spans += tokens;
    }
    sums.write(tile, tokens, y);
  }

  static void multiply(const Weight& weight, int64_t tile, const void* prepared, int tokens,
                       const Products& y) {
    const auto form = tokens == 1 ? multiply_up_to<1> : multiply_up_to<kBatchTokens>;
    form(weight, tile, static_cast<const Span*>(prepared), tokens, y);
  }
};

}  // namespace
}  // namespace jaxq
