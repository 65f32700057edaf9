// Chooses a weight's kernel. The build compiles this once for each instruction set, and names it JAXQ_KERNEL.

#include "float8_kernel.h"
#include "float_kernel.h"
#include "integer_kernel.h"
#include "table_kernel.h"
#include "widening.h"

namespace jaxq {
namespace {

// What is returned for a weight that no kernel reads in that arithmetic.
constexpr Kernel kNone = {};

// Whether each run of this many columns, in a row padded to whole blocks, lies within one group.
bool groups_hold(const Weight& weight, int columns) {
  return (weight.groups == 1 ? weight.blocks * kBlockColumns : weight.group_size) % columns == 0;
}

template <int kBits>
Kernel tall_tile_kernel(const Weight& weight, Arithmetic arithmetic, bool lone) {
  if (weight.bits != kBits || weight.reading != Reading::kInteger || !groups_hold(weight, kBlockColumns)) {
    return kNone;
  }
  if (weight.super_scales.values || weight.zeros.values) return kNone;
  if (arithmetic == Arithmetic::kFloat) {
    return FloatKernel<kBits, Reading::kInteger, kTallTileRows>::describe(weight);
  }
  if constexpr (kBits == 1) {
    if (groups_hold(weight, 128)) return TableKernel<kBits, 128>::describe(weight, lone);
  }
  if (groups_hold(weight, 64)) return TableKernel<kBits, 64>::describe(weight, lone);
  return TableKernel<kBits, kBlockColumns>::describe(weight, lone);
}

template <int kBits, Reading kReading, bool kHalves>
Kernel integer_kernel(const Weight& weight, Arithmetic arithmetic, bool lone) {
  return arithmetic == Arithmetic::kInt8Dots
             ? IntegerKernel<kBits, kReading, kHalves, kHasDots>::describe(weight, lone)
             : IntegerKernel<kBits, kReading, kHalves, kIsNeonDotprod>::describe(weight, lone);
}

// For codes of `kBits` to `kMostBits` bits.
template <Reading kReading, int kBits, int kMostBits = kBits>
Kernel short_tile_kernel(const Weight& weight, Arithmetic arithmetic, bool lone) {
  if constexpr (kBits < kMostBits) {
    if (weight.bits > kBits) return short_tile_kernel<kReading, kBits + 1, kMostBits>(weight, arithmetic, lone);
  }
  if (weight.bits != kBits || !groups_hold(weight, kBlockColumns / 2)) return kNone;
  constexpr bool kIsWholeTable = kReading == Reading::kByteTable || kReading == Reading::kShortTable;
  if (arithmetic == Arithmetic::kFloat) {
    if constexpr (!kIsWholeTable) return FloatKernel<kBits, kReading>::describe(weight);
  } else if constexpr (kIsWholeTable || kReading == Reading::kInteger) {
    if (groups_hold(weight, kBlockColumns)) return integer_kernel<kBits, kReading, false>(weight, arithmetic, lone);
    if constexpr (kReading != Reading::kShortTable) {
      return integer_kernel<kBits, kReading, true>(weight, arithmetic, lone);
    }
  }
  return kNone;
}

template <Reading kReading>
Kernel float8_kernel(const Weight& weight, Arithmetic arithmetic) {
  if (weight.bits != 8 || !groups_hold(weight, kBlockColumns / 2)) return kNone;
  if (weight.biases.values || weight.zeros.values) return kNone;
  if constexpr (kIsAvx512) {
    if (arithmetic == Arithmetic::kBfloat16) return Bfloat16Kernel<kReading>::describe(weight);
  }
  return arithmetic == Arithmetic::kFloat ? Float8Kernel<kReading>::describe(weight) : kNone;
}

Kernel plain_kernel(const Weight& weight, Arithmetic arithmetic, bool lone) {
  if (weight.tile_rows == kTallTileRows) {
    return (weight.bits == 1 ? tall_tile_kernel<1> : tall_tile_kernel<2>)(weight, arithmetic, lone);
  }
  switch (weight.reading) {
    case Reading::kInteger: return short_tile_kernel<Reading::kInteger, 1, 8>(weight, arithmetic, lone);
    case Reading::kByteTable: return short_tile_kernel<Reading::kByteTable, 2, 4>(weight, arithmetic, lone);
    case Reading::kShortTable: return short_tile_kernel<Reading::kShortTable, 4>(weight, arithmetic, lone);
    case Reading::kFloatTable: return short_tile_kernel<Reading::kFloatTable, 2, 4>(weight, arithmetic, lone);
    case Reading::kE4m3: return float8_kernel<Reading::kE4m3>(weight, arithmetic);
    case Reading::kE5m2: return float8_kernel<Reading::kE5m2>(weight, arithmetic);
  }
  return kNone;
}

template <Arithmetic kArithmetic, bool kLone>
void multiply_widened(const Weight& weight, int64_t tile, const void* prepared, int tokens, const Products& y) {
  const Kernel kernel = plain_kernel(weight, kArithmetic, kLone);
  Products of_tiles = y;
  of_tiles.first_row -= tile * kShortTileRows;
  const int64_t tiles_left = (of_tiles.first_row + y.rows + kShortTileRows - 1) / kShortTileRows;
  kernel.multiply(widen_tiles(weight, tile, smaller<int64_t>(kernel.tiles, tiles_left)), 0, prepared, tokens, of_tiles);
}

template <Arithmetic kArithmetic>
Kernel compact_kernel(const Weight& weight, bool lone) {
  Kernel kernel = plain_kernel(weight, kArithmetic, lone);
  if (!kernel.multiply || !can_widen(weight)) return kNone;
  kernel.multiply = lone ? multiply_widened<kArithmetic, true> : multiply_widened<kArithmetic, false>;
  kernel.multiply_transposed = nullptr;
  return kernel;
}

}  // namespace

Kernel JAXQ_KERNEL(const Weight& weight, Arithmetic arithmetic, bool lone) {
  if (!weight.compact.tile_lines) return plain_kernel(weight, arithmetic, lone);
  switch (arithmetic) {
    case Arithmetic::kFloat: return compact_kernel<Arithmetic::kFloat>(weight, lone);
    case Arithmetic::kInt8: return compact_kernel<Arithmetic::kInt8>(weight, lone);
    case Arithmetic::kInt8Dots: return compact_kernel<Arithmetic::kInt8Dots>(weight, lone);
    default: return kNone;
  }
}

}  // namespace jaxq
