// Tall tiles of one-bit and two-bit codes, by table look-up.
//
// Four activations have 16 signed sums. These are rounded to bytes, and one byte shuffle then applies four
// columns to a whole vector of rows. Rounding each sum once, not its four terms, halves the error, which
// pays for a scale that covers up to 128 columns in place of 32.
//
// A two-bit code counts as two columns, of which the second has twice the activation.
#pragma once

#include "activations.h"
#include "groups.h"
#include "tile.h"

namespace jaxq {
namespace {

// A span is the columns that share a scale of the activations. It lies within one group.
template <int kBits, int kSpanColumns>
class TableKernel {
 public:
  static Kernel describe(const Weight& weight, bool lone) {
    const int64_t spans = (weight.columns + kSpanColumns - 1) / kSpanColumns;
    return {kBatchTokens, spans * sizeof(Span), prepare, lone ? multiply<true> : multiply<false>};
  }

 private:
  static constexpr int kBatchTokens = 16;
  static constexpr int kSpanBits = kBits * kSpanColumns;
  static constexpr int kTables = kSpanBits / 4;
  static constexpr int kSpanLines = kSpanBits / kStreamColumns;
  static constexpr int kZeroEntry = 128;
  static constexpr int kTopCode = (1 << kBits) - 1;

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
    for (int i = 0; i < kSpanBits; i += kLanes) {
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
    if (kBits > 1) span.sum /= kTopCode;
    const float scale = scale_for(largest) * kSumMargin, reciprocal = 1 / scale;
    span.scale = scale / 2;
    for (int i = 0; i < kSpanBits; i += kLanes) {
      const U32 tables = make_tables(load<F32>(x + i) * reciprocal);
      std::memcpy(span.tables + i / 4, &tables, sizeof tables);
    }
  }

  static void prepare(const Weight& weight, const float* const* x, int tokens, void* prepared) {
    for (int token = 0; token < tokens; ++token) {
      for (int64_t column = 0; column < weight.columns; column += kSpanColumns) {
        float spare[kSpanColumns];
        const float* values = padded(x[token] + column, weight.columns - column, spare);
        float by_bit[kSpanBits];
        if constexpr (kBits == 2) {
          for (int i = 0; i < kSpanColumns; ++i) by_bit[2 * i] = values[i], by_bit[2 * i + 1] = 2 * values[i];
          values = by_bit;
        }
        make_span(values, static_cast<Span*>(prepared)[column / kSpanColumns * tokens + token]);
      }
    }
  }

  // Adds `kCount` tables' entries to each part's `wrapped`, and gives their mean, too high by up to a half
  // for each halving.
  template <int kCount, typename Indices>
  static JAXQ_INLINE void mean_entry(const Span& span, int first, Indices indices, U8 (&wrapped)[kTileParts],
                                     U8 (&means)[kTileParts]) {
    if constexpr (kCount == 1) {
      JAXQ_UNROLL for (int part = 0; part < kTileParts; ++part) {
        means[part] = look_up(span.tables[first], indices(first, part));
        wrapped[part] += means[part];
        settle(wrapped[part]);
      }
    } else {
      U8 later[kTileParts];
      mean_entry<kCount / 2>(span, first, indices, wrapped, means);
      mean_entry<kCount / 2>(span, first + kCount / 2, indices, wrapped, later);
      JAXQ_UNROLL for (int part = 0; part < kTileParts; ++part) {
        means[part] = average(means[part], later[part]);
        settle(means[part]);
      }
    }
  }

  // Entries are summed without widening them. Their mean gives the sum to within 80, and their sum modulo 256
  // then gives it exactly.
  template <typename Indices>
  static JAXQ_INLINE void add_span(const Span& span, Indices indices, const Affine<kTallTileRows>& affine,
                                   int first_part, F32* sums) {
    U8 wrapped[kTileParts] = {}, means[kTileParts];
    mean_entry<kTables>(span, 0, indices, wrapped, means);
    JAXQ_UNROLL for (int part = 0; part < kTileParts; ++part) {
      const U8 mean = means[part] - kZeroEntry;
      const U8 remainder = wrapped[part] - U8(U32(mean) * kTables & uint8_t(0xFF * kTables) * kEachByte);
      JAXQ_UNROLL for (int odd = 0; odd < 2; ++odd) {
        const uint32_t pick = 0x00010001 << 8 * odd;
        const I16 pair = dot_bytes(splat(pick * kTables), U32(mean)) + dot_bytes(splat(pick), U32(remainder));
        JAXQ_UNROLL for (int high = 0; high < 2; ++high) {
          const int vector = (2 * high + odd) * kParts + first_part + part;
          const F32 dot = to_float(high ? high_shorts(pair) : low_shorts(pair));
          const F32 sum = multiply_add(affine.intercepts[vector], splat(span.sum), sums[vector]);
          sums[vector] = multiply_add(dot, affine.slopes[vector] * span.scale, sum);
        }
      }
    }
  }

  // A lone token takes its indices straight from the codes. Several share them.
  template <bool kLone>
  static void multiply(const Weight& weight, int64_t tile, const void* prepared, int tokens, const Products& y) {
    if (kLone) tokens = 1;
    Sums<kLone ? 1 : kBatchTokens, kTallTileRows> sums(tokens);
    Groups<kTallTileRows> groups(weight, tile, kTopCode / 2.0f);
    const Span* spans = static_cast<const Span*>(prepared);
    const uint8_t* lines = weight.codes + tile * weight.blocks * kStreams * kBits * kLineBytes;
    ReadAhead<kLone, 1, kSpanLines> ahead(lines, weight.blocks * kBlockColumns / kSpanColumns);
    for (int64_t column = 0; column < weight.columns; column += kSpanColumns) {
      const Affine<kTallTileRows>& affine = groups.at(column);
      for (int first = 0; first < kParts; first += kTileParts) {
        const auto unpack_indices = [&](int table, int part) {
          if (table % (2 * kParts) == 0) ahead.fetch(table / 2 + first + part);
          return unpack<4>(lines + (first + part) * kVectorBytes, table);
        };
        if constexpr (kLone) {
          add_span(spans[0], unpack_indices, affine, first, sums.values[0]);
        } else {
          U32 indices[kTables][kTileParts];
          JAXQ_UNROLL for (int table = 0; table < kTables; ++table) {
            JAXQ_UNROLL for (int part = 0; part < kTileParts; ++part) indices[table][part] = unpack_indices(table, part);
          }
          const auto kept_indices = [&](int table, int part) { return indices[table][part]; };
          for (int token = 0; token < tokens; ++token) {
            add_span(spans[token], kept_indices, affine, first, sums.values[token]);
          }
        }
      }
      lines += kSpanLines * kLineBytes;
      spans += tokens;
      ahead.step();
    }
    sums.write(tile, tokens, y);
  }
};

}  // namespace
}  // namespace jaxq
