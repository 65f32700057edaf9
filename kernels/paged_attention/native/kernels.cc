// Attention over one segment. The build compiles this once for each instruction set, and names it JAXQ_KERNEL.

#include "blocks.h"
#include "decoding.h"
#include "backends/native/float_product.h"
#include "backends/native/softmax.h"

namespace jaxq::paged {
namespace {

constexpr float kInfinity = __builtin_inff();

// Turns a row's products from `first` to `count` into weights, which are zero outside `[begin, end)`.
JAXQ_INLINE void weigh(float* row, int first, int count, int begin, int end, float scale, const float* key_scales,
                       const float* value_scales, float& peak, float& total) {
  I32 keys;
  for (int lane = 0; lane < kLanes; ++lane) keys[lane] = first + lane;
  const uint32_t visible = larger(end - begin, 0);
  F32 peaks = splat(-__FLT_MAX__), totals{};
  for (int key = first; key < count; key += kLanes, keys += kLanes) {
    const F32 scaled = load<F32>(row + key) * scale * load<F32>(key_scales + key);
    const F32 logits = U32(keys - begin) < visible ? scaled : splat(-kInfinity);
    store_floats(row + key, logits);
    peaks = larger(logits, peaks);
  }
  peak = across_lanes(peaks, [](auto a, auto b) { return larger(a, b); });
  peaks = splat(peak);
  for (int key = first; key < count; key += kLanes) {
    const F32 weights = exponential(load<F32>(row + key) - peaks);
    totals += weights;
    store_floats(row + key, weights * load<F32>(value_scales + key));
  }
  total = across_lanes(totals, [](auto a, auto b) { return a + b; });
}

// The slots of a segment's keys. Past the tile's last key they go on within its page, or are those of page 0.
// Keys before the tile's first stand on that one, since their own pages may have been freed.
void find_slots(const Cache& cache, const Tile& tile, int64_t first_key, int64_t* slots) {
  const int skipped = larger<int64_t>(tile.begin - first_key, 0);
  int64_t entry = (first_key + skipped) / cache.page_size, offset = (first_key + skipped) % cache.page_size;
  for (int key = skipped; key < kSegmentKeys; ++entry, offset = 0) {
    const int64_t listed = first_key + key < tile.end ? tile.pages[entry] : 0;
    const int64_t page = smaller(larger<int64_t>(listed, 0), cache.pages - 1);
    const int64_t first = (page * cache.heads + tile.head) * cache.page_size + offset;
    const int run = smaller<int64_t>(cache.page_size - offset, kSegmentKeys - key);
    for (int i = 0; i < run; ++i) slots[key + i] = first + i;
    key += run;
  }
  for (int key = 0; key < skipped; ++key) slots[key] = slots[skipped];
}

// Which of its sequence's tokens a row of the tile is, and its index among all the queries.
struct Row {
  int64_t token, index;
};

JAXQ_INLINE Row row_of(const Cache& cache, const Queries& queries, const Tile& tile, int row) {
  const uint32_t in_sequence = tile.first_row + row, group = queries.group;
  const int64_t token = in_sequence / group;
  return {token, ((tile.offset + token) * cache.heads + tile.head) * group + in_sequence % group};
}

void gather(const Cache& cache, const Queries& queries, const Tile& tile, float* scratch) {
  for (int row = 0; row < tile.count; ++row) {
    const float* const query = queries.values + row_of(cache, queries, tile, row).index * cache.width;
    std::memcpy(scratch + row * cache.width, query, cache.width * sizeof(float));
  }
}

void read_scales(const float* array, const int64_t* slots, int count, float* scales) {
  for (int key = 0; key < kSegmentKeys; key += kLanes) store_floats(scales + key, splat(1.f));
  for (int key = 0; array && key < count; ++key) scales[key] = array[slots[key]];
}

void sum_segment(const Cache& cache, const Queries& queries, const Tile& tile, int64_t segment, float* scratch,
                 float* sums) {
  const int64_t width = cache.width, first_key = segment * kSegmentKeys;
  const int first = larger<int64_t>(tile.begin - first_key, 0) / kBlockKeys * kBlockKeys;
  const int count = smaller<int64_t>(kSegmentKeys, tile.end - first_key);
  const int padded_count = (count + kBlockKeys - 1) / kBlockKeys * kBlockKeys;
  const float* const rows = scratch;
  float *const block = scratch + tile.count * width, *const turned = block + kBlockKeys * width;
  float* const logits = turned + kBlockKeys * width;
  const auto widen = kWiden[int(cache.element)];

  int64_t slots[kSegmentKeys], next_slots[kSegmentKeys];
  float key_scales[kSegmentKeys], value_scales[kSegmentKeys];
  find_slots(cache, tile, first_key, slots);
  find_slots(cache, tile, first_key + kSegmentKeys, next_slots);
  read_scales(cache.key_scales, slots, count, key_scales);
  read_scales(cache.value_scales, slots, count, value_scales);

  const bool is_direct = reads_directly(cache, tile);
  // The segment before has asked for a later one's keys.
  if (is_direct && first_key <= tile.begin) prefetch_keys(cache, slots, first, count);
  for (int key = first; is_direct && key < count; key += kBlockKeys) {
    // Counted from the last, since those before a window stand on its first.
    const int64_t start = (slots[key + kBlockKeys - 1] + 1 - kBlockKeys) * width;
    kMultiplyKeys[tile.count - 1](rows, static_cast<const uint16_t*>(cache.keys) + start,
                                  static_cast<const uint16_t*>(cache.values) + start, width, logits + key);
  }
  for (int key = first; !is_direct && key < count; key += kBlockKeys) {
    widen(cache.keys, slots + key, smaller(kBlockKeys, count - key), cache.values, slots + key, width, block);
    transpose(block, width, turned);
    if (cache.rounding != Rounding::kNone) round_keys(cache.rounding, width, turned, key_scales + key);
    multiply_floats(rows, width, tile.count, turned, width, kBlockKeys, {logits + key, kSegmentKeys}, false);
  }
  for (int row = 0; row < tile.count; ++row) {
    const auto [token, index] = row_of(cache, queries, tile, row);
    const int64_t end = tile.start + token + 1 - first_key;
    const int64_t ahead = queries.sees_ahead ? larger<int64_t>(queries.sees_ahead[tile.offset + token], 0) : 0;
    const float scale = queries.scales ? queries.scales[index] * queries.scale : queries.scale;
    float* const tail = sums + row * sums_floats(width) + width;
    weigh(logits + row * kSegmentKeys, first, padded_count, larger<int64_t>(end - queries.window, 0),
          smaller<int64_t>(count, end + ahead), scale, key_scales, value_scales, tail[0], tail[1]);
  }
  if (is_direct) {
    return kMultiplyValues[tile.count - 1](cache, logits + first, slots + first, next_slots, count - first, sums);
  }
  for (int key = first; key < count; key += kBlockKeys) {
    widen(cache.values, slots + key, smaller(kBlockKeys, count - key), cache.keys, next_slots + key, width, block);
    multiply_floats(logits + key, kSegmentKeys, tile.count, block, kBlockKeys, width,
                    {sums, sums_floats(width)}, key > first);
  }
}

void merge(int64_t width, int rows, const float* next, float* sums) {
  for (int row = 0; row < rows; ++row, next += sums_floats(width), sums += sums_floats(width)) {
    if (next[width + 1] == 0) continue;
    const float peak = larger(sums[width], next[width]);
    const F32 kept = exponential(splat(sums[width] - peak)), added = exponential(splat(next[width] - peak));
    for (int64_t i = 0; i < width; i += kLanes) {
      store_floats(sums + i, multiply_add(load<F32>(sums + i), kept, load<F32>(next + i) * added));
    }
    sums[width] = peak;
    sums[width + 1] = sums[width + 1] * kept[0] + next[width + 1] * added[0];
  }
}

void finish(const Cache& cache, const Queries& queries, const Tile& tile, const float* sums) {
  const int64_t width = cache.width;
  for (int row = 0; row < tile.count; ++row, sums += sums_floats(width)) {
    const int64_t index = row_of(cache, queries, tile, row).index;
    float factor = 1 / sums[width + 1];
    if (queries.sinks) {
      const float peak = larger(sums[width], queries.sinks[index]);
      const float kept = exponential(splat(sums[width] - peak))[0];
      factor = kept / (sums[width + 1] * kept + exponential(splat(queries.sinks[index] - peak))[0]);
    }
    float* const output = queries.output + index * width;
    for (int64_t i = 0; i < width; i += kLanes) store_floats(output + i, load<F32>(sums + i) * factor);
  }
}

}  // namespace

Kernel JAXQ_KERNEL() { return {gather, sum_segment, merge, finish}; }

}  // namespace jaxq::paged
