// Reads a call's cache and sequences, and divides its attention into tasks.
#pragma once

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "kernel.h"
#include "backends/native/instruction_sets.h"
#include "backends/native/team.h"
#include "backends/native/workspace.h"
#include "xla/ffi/api/ffi.h"

namespace jaxq::paged {
namespace {

namespace ffi = xla::ffi;

constexpr decltype(&portable_kernel) kKernels[] = {JAXQ_KERNELS};

// Enough to repay widening the keys, and few enough to stay in the second-level cache.
constexpr int kTileRows = 96;

// Tiles this small are decoding, where a sum for every segment takes little memory.
constexpr int kDecodingRows = 16;

thread_local Workspace task_space, call_space;

int64_t first_segment(const Tile& tile) { return tile.begin / kSegmentKeys; }
int64_t segments_of(const Tile& tile) { return (tile.end + kSegmentKeys - 1) / kSegmentKeys - first_segment(tile); }

void attend_by_tile(const Kernel& kernel, const Cache& cache, const Queries& queries, const std::vector<Tile>& tiles,
                    ffi::ThreadPool& pool) {
  run_tasks(pool, tiles.size(), [&](int64_t index, int64_t&) {
    const Tile& tile = tiles[index];
    const int64_t size = tile.count * sums_floats(cache.width);
    float* const sums = task_space.floats(2 * size + scratch_floats(cache.width, tile.count));
    float *const next = sums + size, *const scratch = next + size;
    kernel.gather(cache, queries, tile, scratch);
    kernel.sum_segment(cache, queries, tile, first_segment(tile), scratch, sums);
    for (int64_t segment = 1; segment < segments_of(tile); ++segment) {
      kernel.sum_segment(cache, queries, tile, first_segment(tile) + segment, scratch, next);
      kernel.merge(cache.width, tile.count, next, sums);
    }
    kernel.finish(cache, queries, tile, sums);
  });
}

// The same arithmetic, for when there are too few tiles to keep the threads busy.
void attend_by_segment(const Kernel& kernel, const Cache& cache, const Queries& queries,
                       const std::vector<Tile>& tiles, int rows, ffi::ThreadPool& pool) {
  std::vector<int64_t> firsts{0};
  for (const Tile& tile : tiles) firsts.push_back(firsts.back() + segments_of(tile));
  const int64_t size = rows * sums_floats(cache.width);
  float* const sums = call_space.floats(firsts.back() * size);
  run_tasks(pool, firsts.back(), [&](int64_t index, int64_t& gathered) {
    const int64_t number = std::upper_bound(firsts.begin(), firsts.end(), index) - firsts.begin() - 1;
    const Tile& tile = tiles[number];
    float* const scratch = task_space.floats(scratch_floats(cache.width, rows));
    if (std::exchange(gathered, number) != number) kernel.gather(cache, queries, tile, scratch);
    const int64_t segment = first_segment(tile) + index - firsts[number];
    kernel.sum_segment(cache, queries, tile, segment, scratch, sums + index * size);
  });
  for (size_t tile = 0; tile < tiles.size(); ++tile) {
    float* const first = sums + firsts[tile] * size;
    for (int64_t segment = 1; segment < segments_of(tiles[tile]); ++segment) {
      kernel.merge(cache.width, tiles[tile].count, first + segment * size, first);
    }
    kernel.finish(cache, queries, tiles[tile], first);
  }
}

std::optional<Element> element_of(ffi::DataType type) {
  switch (type) {
    case ffi::F32: return Element::kFloat32;
    case ffi::BF16: return Element::kBfloat16;
    case ffi::F16: return Element::kFloat16;
    case ffi::S8: return Element::kInt8;
    default: return std::nullopt;
  }
}

// `buffers` are the keys and the values and, for int8, their scales.
std::optional<Cache> read_cache(const ffi::RemainingArgs& buffers, int64_t precision) {
  const auto keys = buffers.get<ffi::AnyBuffer>(0), values = buffers.get<ffi::AnyBuffer>(1);
  if (!keys.has_value() || !values.has_value() || keys->element_type() != values->element_type()) return {};
  const auto element = element_of(keys->element_type());
  const auto shape = keys->dimensions();
  if (!element || shape.size() != 4 || !(shape == values->dimensions()) || keys->element_count() == 0) return {};
  if (shape[3] % kWidthMultiple || precision < 0 || precision > int(Rounding::kFp8)) return {};
  Cache cache{keys->untyped_data(), values->untyped_data(), nullptr, nullptr, shape[0], shape[1], shape[2], shape[3],
              *element, Rounding(precision)};
  if (*element != Element::kInt8) return cache;

  const auto key_scales = buffers.get<ffi::Buffer<ffi::F32>>(2), value_scales = buffers.get<ffi::Buffer<ffi::F32>>(3);
  const size_t slots = keys->element_count() / cache.width;
  if (!key_scales.has_value() || key_scales->element_count() != slots) return {};
  if (!value_scales.has_value() || value_scales->element_count() != slots) return {};
  cache.key_scales = key_scales->typed_data();
  cache.value_scales = value_scales->typed_data();
  cache.rounding = Rounding::kNone;
  return cache;
}

ffi::Error invalid(const char* reason) {
  return ffi::Error::InvalidArgument(std::string("jaxq_paged_attention: ") + reason);
}

using FloatBuffer = ffi::Buffer<ffi::F32>;
using IntegerBuffer = ffi::BufferR1<ffi::S32>;

const float* unless_empty(const FloatBuffer& buffer) {
  return buffer.element_count() ? buffer.typed_data() : nullptr;
}

// As in `kernels/sequences.py`. `offsets` has the index of each sequence's first token.
struct Sequences {
  const int32_t *page_table, *offsets, *starts, *counts;
  int64_t count, entries;
};

// Nothing if the arrays differ in length, or a sequence lies outside the step's `tokens`.
std::optional<Sequences> read_sequences(const ffi::BufferR2<ffi::S32>& page_table, const IntegerBuffer& offsets,
                                        const IntegerBuffer& starts, const IntegerBuffer& counts, int64_t tokens) {
  const Sequences sequences{page_table.typed_data(), offsets.typed_data(), starts.typed_data(), counts.typed_data(),
                            page_table.dimensions()[0], page_table.dimensions()[1]};
  for (const IntegerBuffer* buffer : {&offsets, &starts, &counts}) {
    if (int64_t(buffer->element_count()) != sequences.count) return {};
  }
  for (int64_t i = 0; i < sequences.count; ++i) {
    const int64_t offset = sequences.offsets[i], count = sequences.counts[i];
    if (count != 0 && (count < 0 || sequences.starts[i] < 0 || offset < 0 || offset + count > tokens)) return {};
  }
  return sequences;
}

// The output of padding tokens is left as it is.
void attend(ffi::ThreadPool& pool, int64_t instruction_set, const Cache& cache, const Queries& queries,
            const Sequences& sequences) {
  const int64_t group = queries.group, capacity = sequences.entries * cache.page_size;
  std::vector<Tile> tiles;
  int most_rows = 0;
  for (int64_t sequence = 0; sequence < sequences.count; ++sequence) {
    const int64_t offset = sequences.offsets[sequence], start = sequences.starts[sequence];
    const int64_t count = sequences.counts[sequence];
    if (count == 0) continue;
    const int32_t* const pages = sequences.page_table + sequence * sequences.entries;
    const int64_t rows = std::min(count, capacity - start) * group;
    for (int64_t head = 0; head < cache.heads; ++head) {
      for (int64_t row = 0; row < rows; row += kTileRows) {
        const int tile_rows = std::min<int64_t>(kTileRows, rows - row);
        const int64_t begin = std::max<int64_t>(start + row / group + 1 - queries.window, 0);
        const int64_t last = (row + tile_rows - 1) / group;
        int64_t end = start + last + 1;
        for (int64_t token = row / group; queries.sees_ahead && token <= last; ++token) {
          end = std::max(end, start + std::min(token + 1 + queries.sees_ahead[offset + token], rows / group));
        }
        tiles.push_back({pages, head, offset, start, row, begin, end, tile_rows});
        most_rows = std::max(most_rows, tile_rows);
      }
    }
  }
  const Kernel kernel = kKernels[instruction_set]();
  if (most_rows <= kDecodingRows && int64_t(tiles.size()) < 8 * pool.num_threads()) {
    attend_by_segment(kernel, cache, queries, tiles, most_rows, pool);
  } else {
    attend_by_tile(kernel, cache, queries, tiles, pool);
  }
}

}  // namespace
}  // namespace jaxq::paged
