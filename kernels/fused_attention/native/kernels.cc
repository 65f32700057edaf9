// From projected heads to queries and the cache's entries, as `rotary.py` and `PagedCache.entries` define them.
// The build compiles this once for each instruction set, and names it JAXQ_KERNEL.

#include "backends/native/rows.h"
#include "kernel.h"

namespace jaxq::rotary {
namespace {

using paged::Element;

void turn(const Step& step, const Norm& norm, const float* head, int64_t token, float scale, int64_t width,
          float* turned) {
  if (norm.weight.values) {
    normalize(norm, head, width, turned);
  } else {
    std::memcpy(turned, head, width * sizeof(float));
  }
  for (int64_t i = 0; scale != 1 && i < width; ++i) turned[i] *= scale;
  const float *const cosines = step.cos + token * step.pairs, *const sines = step.sin + token * step.pairs;
  for_each_vector(step.pairs, [&](int64_t i, int count) __attribute__((always_inline)) {
    const F32 first = load_some(turned + i, count), second = load_some(turned + step.pairs + i, count);
    const F32 cosine = load_some(cosines + i, count), sine = load_some(sines + i, count);
    store_some(turned + i, first * cosine - second * sine, count);
    store_some(turned + step.pairs + i, second * cosine + first * sine, count);
  });
}

// To the nearest, and a tie to the even one. NaN stays NaN.
JAXQ_INLINE uint16_t to_bfloat16(float value) {
  const uint32_t bits = load<uint32_t>(&value);
  return (bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// Gives the scale. Magnitudes are compared as integers, among which NaN is the largest and so reaches it.
float to_levels(const float* head, int64_t width, int8_t* __restrict levels) {
  int32_t largest = 0;
  for (int64_t i = 0; i < width; ++i) largest = larger(largest, load<int32_t>(head + i) & 0x7FFFFFFF);
  const float scale = load<float>(&largest) * (1.f / 127), reciprocal = 1 / larger(scale, 1e-30f);
  for (int64_t i = 0; i < width; ++i) {
    const float rounded = head[i] * reciprocal + 0x1.8p23f;  // The nearest integer is now in its low bits.
    levels[i] = int8_t(load<int32_t>(&rounded));
  }
  return scale;
}

void write(const paged::Cache& cache, const float* head, int64_t slot, void* array, float* scales) {
  const int64_t width = cache.width;
  if (cache.element == Element::kInt8) {
    scales[slot] = to_levels(head, width, static_cast<int8_t*>(array) + slot * width);
  } else if (cache.element == Element::kBfloat16) {
    uint16_t* __restrict const halves = static_cast<uint16_t*>(array) + slot * width;
    for (int64_t i = 0; i < width; ++i) halves[i] = to_bfloat16(head[i]);
  } else {
    std::memcpy(static_cast<float*>(array) + slot * width, head, width * sizeof(float));
  }
}

// Makes up for the centring of the keys, as `prepare` in `paged_attention/queries.py` does.
void centre_query(const Step& step, int64_t kv_head, int64_t width, float* query, float* sink) {
  const float *const offset = step.key_offset + kv_head * width, *const spread = step.key_spread + kv_head * width;
  float shift = 0;
  for (int64_t i = 0; sink && i < width; ++i) shift += query[i] * offset[i];
  if (sink) *sink -= step.scale * shift;
  for (int64_t i = 0; i < width; ++i) query[i] *= spread[i];
}

}  // namespace

void JAXQ_KERNEL(const Step& step, const paged::Cache& cache, int64_t token, int64_t page, int64_t position,
                 float* scratch, const Written& written) {
  const int64_t width = cache.width, heads = cache.heads * step.group;
  const float query_scale = step.query_scales ? step.query_scales[token] : 1;
  for (int64_t head = 0; head < heads; ++head) {
    const int64_t index = token * heads + head;
    float *const query = written.queries + index * width, *const sink = step.sinks ? written.sinks + index : nullptr;
    turn(step, step.q_norm, step.q + index * width, token, query_scale, width, query);
    if (sink) *sink = step.sinks[head];
    if (step.key_offset) centre_query(step, head / step.group, width, query, sink);
  }
  // As with XLA's scatter, a page that the cache lacks is not written.
  for (int64_t head = 0; head < cache.heads && page >= 0 && page < cache.pages; ++head) {
    const int64_t first = (token * cache.heads + head) * width;
    const int64_t slot = (page * cache.heads + head) * cache.page_size + position;
    turn(step, step.k_norm, step.k + first, token, 1, width, scratch);
    for (int64_t i = 0; step.key_offset && i < width; ++i) {
      scratch[i] = (scratch[i] - step.key_offset[head * width + i]) / step.key_spread[head * width + i];
    }
    write(cache, scratch, slot, written.keys, written.key_scales);
    write(cache, step.v + first, slot, written.values, written.value_scales);
  }
}

}  // namespace jaxq::rotary
