// The entry point for XLA: checks a call.

#include "tasks.h"

namespace jaxq::paged {
namespace {

// After the cache's `buffers` may come `sees_ahead`.
// A `window` of 0 is none. The output of padding tokens is left as it is.
ffi::Error handle(ffi::ThreadPool pool, ffi::BufferR4<ffi::F32> values, FloatBuffer scales, FloatBuffer sinks,
                  ffi::BufferR2<ffi::S32> page_table, IntegerBuffer offsets, IntegerBuffer starts,
                  IntegerBuffer counts, ffi::RemainingArgs buffers, ffi::ResultBufferR4<ffi::F32> output,
                  float scale, int64_t window, int64_t precision, int64_t instruction_set) {
  if (instruction_set < 0 || instruction_set >= jaxq_instruction_sets()) {
    return invalid("this CPU lacks the instruction set");
  }
  const std::optional<Cache> cache = read_cache(buffers, precision);
  if (!cache) return invalid("no kernel reads a cache of these shapes and types");
  const auto shape = values.dimensions();
  const int64_t tokens = shape[0], group = shape[2];
  const std::optional<Sequences> sequences = read_sequences(page_table, offsets, starts, counts, tokens);
  const auto is_per_query = [&](const FloatBuffer& buffer) {
    return buffer.element_count() == 0 || buffer.element_count() * cache->width == values.element_count();
  };
  if (shape[1] != cache->heads || shape[3] != cache->width || !(shape == output->dimensions()) || window < 0 ||
      !is_per_query(scales) || !is_per_query(sinks) || !sequences) {
    return invalid("the queries do not fit the cache or the sequences");
  }
  const int64_t capacity = sequences->entries * cache->page_size;
  const int32_t* sees_ahead = nullptr;
  if (const size_t index = cache->key_scales ? 4 : 2; index < buffers.size()) {
    const auto ahead = buffers.get<IntegerBuffer>(index);
    if (!ahead.has_value() || int64_t(ahead->element_count()) != tokens) return invalid("sees_ahead does not fit");
    sees_ahead = ahead->typed_data();
  }
  const Queries queries{values.typed_data(), unless_empty(scales), unless_empty(sinks), output->typed_data(),
                        group, window ? window : capacity, scale, sees_ahead};
  attend(pool, instruction_set, *cache, queries, *sequences);
  return ffi::Error::Success();
}

}  // namespace
}  // namespace jaxq::paged

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxq_paged_attention, jaxq::paged::handle,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Arg<xla::ffi::BufferR4<xla::ffi::F32>>()
                                  .Arg<xla::ffi::Buffer<xla::ffi::F32>>()
                                  .Arg<xla::ffi::Buffer<xla::ffi::F32>>()
                                  .Arg<xla::ffi::BufferR2<xla::ffi::S32>>()
                                  .Arg<xla::ffi::BufferR1<xla::ffi::S32>>()
                                  .Arg<xla::ffi::BufferR1<xla::ffi::S32>>()
                                  .Arg<xla::ffi::BufferR1<xla::ffi::S32>>()
                                  .RemainingArgs()
                                  .Ret<xla::ffi::BufferR4<xla::ffi::F32>>()
                                  .Attr<float>("scale")
                                  .Attr<int64_t>("window")
                                  .Attr<int64_t>("precision")
                                  .Attr<int64_t>("instruction_set"));

#pragma GCC visibility pop
