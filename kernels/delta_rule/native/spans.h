// The sequences of a step, as both entry points read them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace jaxq::delta {

using Table = xla::ffi::BufferR2<xla::ffi::S32>;
using Integers = xla::ffi::BufferR1<xla::ffi::S32>;

// One sequence's tokens, and the slots of its state. One that starts at 0 reads nothing: its source is its target.
struct Span {
  int64_t offset, start, count, source, target;
};

// Those that have tokens, or nothing if one lies outside the step's `tokens` or the pool's `slots`.
inline std::optional<std::vector<Span>> read_spans(const Table& table, const Integers& offsets, const Integers& starts,
                                                   const Integers& counts, int64_t tokens, int64_t slots) {
  const size_t entries = table.dimensions()[0], columns = table.dimensions()[1];
  if (columns < 2 || offsets.element_count() != entries || starts.element_count() != entries ||
      counts.element_count() != entries) {
    return {};
  }
  std::vector<Span> spans;
  for (size_t entry = 0; entry < entries; ++entry) {
    const int64_t offset = offsets.typed_data()[entry], start = starts.typed_data()[entry];
    const int64_t count = counts.typed_data()[entry], target = table.typed_data()[entry * columns + 1];
    const int64_t source = start == 0 ? target : table.typed_data()[entry * columns];
    if (count == 0) continue;
    if (std::min({offset, start, count, source, target}) < 0) return {};
    if (offset + count > tokens || std::max(source, target) >= slots) return {};
    spans.push_back({offset, start, count, source, target});
  }
  return spans;
}

}  // namespace jaxq::delta
