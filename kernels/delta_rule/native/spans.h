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
  bool follows;  // It reads what the span before it wrote.
};

// Those that have tokens, or nothing if one lies outside the step's `tokens` or the pool's `slots`.
// A table of more than two columns has a slot for each token, which then gets a span of its own.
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
    const int64_t count = counts.typed_data()[entry], length = columns > 2 ? 1 : count;
    if (count == 0) continue;
    if (std::min({offset, start, count}) < 0 || offset + count > tokens) return {};
    if (count / length >= int64_t(columns)) return {};
    const int32_t* own = table.typed_data() + entry * columns;
    for (int64_t done = 0; done < count; done += length, ++own) {
      const int64_t target = own[1], source = start + done == 0 ? target : own[0];
      if (std::min(source, target) < 0 || std::max(source, target) >= slots) return {};
      spans.push_back({offset + done, start + done, length, source, target, done > 0});
    }
  }
  return spans;
}

}  // namespace jaxq::delta
