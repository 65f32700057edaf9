// The entry point for XLA: checks a call, prepares its tokens, and hands them to paged attention.

#include <cstring>

#include "backends/native/float_buffers.h"
#include "kernel.h"
#include "paged_attention/native/tasks.h"

namespace jaxq::rotary {
namespace {

namespace ffi = xla::ffi;
using paged::FloatBuffer, paged::IntegerBuffer, paged::invalid, paged::unless_empty;

constexpr PrepareToken* kKernels[] = {JAXQ_KERNELS};

// A few microseconds' work.
constexpr int64_t kTaskFloats = 8 << 10;

thread_local Workspace head_space, query_space;

struct Place {
  int64_t page, position;
  bool is_real = false;
};

// Padding has no place, nor has a position past the page table.
std::vector<Place> places_of(const paged::Sequences& sequences, int64_t tokens, int64_t page_size) {
  std::vector<Place> places(tokens);
  for (int64_t i = 0; i < sequences.count; ++i) {
    const int32_t* const pages = sequences.page_table + i * sequences.entries;
    const int64_t start = sequences.starts[i];
    const int64_t end = std::min(start + sequences.counts[i], sequences.entries * page_size);
    for (int64_t position = start; position < end; ++position) {
      places[sequences.offsets[i] + position - start] = {pages[position / page_size], position % page_size, true};
    }
  }
  return places;
}

bool is_empty_or(const FloatBuffer& buffer, int64_t count) {
  return buffer.element_count() == 0 || int64_t(buffer.element_count()) == count;
}

// The cache's `buffers` are written in place, so the results after the output must be those same arrays.
// `norms` has the epsilon and the offset of the queries' norm, and then of the keys'. An empty array is none.
ffi::Error handle(ffi::ThreadPool pool, ffi::BufferR3<ffi::F32> q, FloatBuffer k, FloatBuffer v,
                  ffi::BufferR2<ffi::F32> cos, FloatBuffer sin, ffi::AnyBuffer q_gain, ffi::AnyBuffer k_gain,
                  FloatBuffer query_scales, FloatBuffer sinks, FloatBuffer key_offset, FloatBuffer key_spread,
                  ffi::BufferR2<ffi::S32> page_table, IntegerBuffer offsets, IntegerBuffer starts,
                  IntegerBuffer counts, ffi::RemainingArgs buffers, ffi::Result<FloatBuffer> output,
                  ffi::RemainingRets, ffi::Span<const float> norms, float scale, int64_t window,
                  int64_t instruction_set) {
  if (instruction_set < 0 || instruction_set >= jaxq_instruction_sets()) {
    return invalid("this CPU lacks the instruction set");
  }
  const std::optional<paged::Cache> cache = paged::read_cache(buffers, 0);
  if (!cache || cache->element == paged::Element::kFloat16) return invalid("no kernel writes to this cache");
  const int64_t tokens = q.dimensions()[0], heads = q.dimensions()[1], width = cache->width;
  const int64_t pairs = cos.dimensions()[1], kv_floats = cache->heads * width;
  const auto q_weight = read_floats(q_gain, width), k_weight = read_floats(k_gain, width);
  const auto sequences = paged::read_sequences(page_table, offsets, starts, counts, tokens);
  if (q.dimensions()[2] != width || heads % cache->heads || output->element_count() != q.element_count() ||
      int64_t(k.element_count()) != tokens * kv_floats || v.element_count() != k.element_count() ||
      cos.dimensions()[0] != tokens || 2 * pairs > width || sin.element_count() != cos.element_count() ||
      !q_weight || !k_weight || norms.size() != 4 || !is_empty_or(query_scales, tokens) ||
      !is_empty_or(sinks, heads) || !is_empty_or(key_offset, kv_floats) ||
      key_spread.element_count() != key_offset.element_count() || window < 0 || !sequences) {
    return invalid("the step does not fit the cache or the sequences");
  }
  const Step step{q.typed_data(), k.typed_data(), v.typed_data(), cos.typed_data(), sin.typed_data(),
                  unless_empty(query_scales), unless_empty(sinks), unless_empty(key_offset),
                  unless_empty(key_spread), {*q_weight, norms[0], norms[1]}, {*k_weight, norms[2], norms[3]},
                  heads / cache->heads, pairs, scale};
  float* const queries = query_space.floats(tokens * heads * (width + 1));
  const Written written{queries, step.sinks ? queries + tokens * heads * width : nullptr,
                        const_cast<void*>(cache->keys), const_cast<void*>(cache->values),
                        const_cast<float*>(cache->key_scales), const_cast<float*>(cache->value_scales)};

  const std::vector<Place> places = places_of(*sequences, tokens, cache->page_size);
  const int64_t token_floats = heads * width, task_tokens = std::max<int64_t>(1, kTaskFloats / token_floats);
  run_tasks(pool, (tokens + task_tokens - 1) / task_tokens, [&](int64_t task, int64_t&) {
    for (int64_t token = task * task_tokens; token < std::min(tokens, (task + 1) * task_tokens); ++token) {
      if (const Place& place = places[token]; place.is_real) {
        kKernels[instruction_set](step, *cache, token, place.page, place.position, head_space.floats(width), written);
      } else {
        std::memset(output->typed_data() + token * token_floats, 0, token_floats * sizeof(float));
      }
    }
  });
  const int64_t capacity = sequences->entries * cache->page_size;
  const paged::Queries prepared{queries, nullptr, written.sinks, output->typed_data(), step.group,
                                window ? window : capacity, scale, nullptr};
  paged::attend(pool, instruction_set, *cache, prepared, *sequences);
  return ffi::Error::Success();
}

}  // namespace
}  // namespace jaxq::rotary

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxq_fused_attention, jaxq::rotary::handle,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Arg<xla::ffi::BufferR3<xla::ffi::F32>>()  // q
                                  .Arg<xla::ffi::Buffer<xla::ffi::F32>>()
                                  .Arg<xla::ffi::Buffer<xla::ffi::F32>>()
                                  .Arg<xla::ffi::BufferR2<xla::ffi::F32>>()  // cos
                                  .Arg<xla::ffi::Buffer<xla::ffi::F32>>()
                                  .Arg<xla::ffi::AnyBuffer>()  // q_gain
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Arg<xla::ffi::Buffer<xla::ffi::F32>>()  // query_scales
                                  .Arg<xla::ffi::Buffer<xla::ffi::F32>>()
                                  .Arg<xla::ffi::Buffer<xla::ffi::F32>>()  // key_offset
                                  .Arg<xla::ffi::Buffer<xla::ffi::F32>>()
                                  .Arg<xla::ffi::BufferR2<xla::ffi::S32>>()  // page_table
                                  .Arg<xla::ffi::BufferR1<xla::ffi::S32>>()
                                  .Arg<xla::ffi::BufferR1<xla::ffi::S32>>()
                                  .Arg<xla::ffi::BufferR1<xla::ffi::S32>>()
                                  .RemainingArgs()
                                  .Ret<xla::ffi::Buffer<xla::ffi::F32>>()
                                  .RemainingRets()
                                  .Attr<xla::ffi::Span<const float>>("norms")
                                  .Attr<float>("scale")
                                  .Attr<int64_t>("window")
                                  .Attr<int64_t>("instruction_set"));

#pragma GCC visibility pop
