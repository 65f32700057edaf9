// Chooses a weight's kernel. The build compiles this once for each instruction set, and names it JAXQ_KERNEL.

#include "float_kernel.h"
#include "integer_kernel.h"
#include "table_kernel.h"

namespace jaxq {
namespace {

// Whether each run of this many columns, in a row padded to whole blocks, lies within one group.
bool groups_hold(const Weight& weight, int columns) {
  return (weight.groups == 1 ? weight.blocks * kBlockColumns : weight.group_size) % columns == 0;
}

Kernel tall_tile_kernel(const Weight& weight, bool round_activations) {
  if (!round_activations) return FloatKernel<1, kTallTileRows>::describe(weight);
  if (groups_hold(weight, 128)) return TableKernel<128>::describe(weight);
  if (groups_hold(weight, 64)) return TableKernel<64>::describe(weight);
  return TableKernel<kBlockColumns>::describe(weight);
}

template <int kBits = 1>
Kernel short_tile_kernel(const Weight& weight, bool round_activations) {
  if constexpr (kBits < 8) {
    if (weight.bits > kBits) return short_tile_kernel<kBits + 1>(weight, round_activations);
  }
  if (!round_activations) return FloatKernel<kBits, kShortTileRows>::describe(weight);
  if (groups_hold(weight, kBlockColumns)) return IntegerKernel<kBits, false>::describe(weight);
  return IntegerKernel<kBits, true>::describe(weight);
}

}  // namespace

Kernel JAXQ_KERNEL(const Weight& weight, bool round_activations) {
  return weight.tile_rows == kTallTileRows ? tall_tile_kernel(weight, round_activations)
                                           : short_tile_kernel(weight, round_activations);
}

}  // namespace jaxq
