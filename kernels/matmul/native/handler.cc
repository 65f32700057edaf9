// The entry point for XLA: checks a call, and divides it into tasks.

#include <algorithm>

#include "kernel.h"
#include "native/instruction_sets.h"
#include "native/team.h"
#include "native/workspace.h"
#include "xla/ffi/api/ffi.h"

namespace jaxq {
namespace {

namespace ffi = xla::ffi;

constexpr decltype(&portable_kernel) kKernels[] = {JAXQ_KERNELS};

// Bytes of codes times tokens: a few microseconds' work, which is worth the cost of sharing it.
constexpr int64_t kTaskSize = 16 << 10;

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

int64_t tile_bytes(const Weight& weight) {
  return weight.tile_rows * weight.blocks * kBlockColumns * weight.bits / 8;
}

// Each thread prepares the tokens that it needs for itself, which spares a barrier and keeps them in its
// cache.
thread_local Workspace workspace;

// A task is a few tiles times a batch of tokens.
void multiply(const Kernel& kernel, const Weight& weight, const float* x, int64_t tokens, float* y,
              ffi::ThreadPool& pool) {
  const int64_t batch_size = std::min<int64_t>(tokens, kernel.most_tokens);
  const int64_t tiles = divide_up(weight.rows, weight.tile_rows);
  const int64_t task_tiles = divide_up(kTaskSize, tile_bytes(weight) * batch_size);
  const int64_t batch_tasks = divide_up(tiles, task_tiles);
  const int64_t tasks = divide_up(tokens, batch_size) * batch_tasks;

  run_tasks(pool, tasks, [&](int64_t index, int64_t& prepared_token) {
    const int64_t token = index / batch_tasks * batch_size, first_tile = index % batch_tasks * task_tiles;
    const int count = std::min(batch_size, tokens - token);
    void* prepared = workspace.bytes(kernel.prepared_bytes_per_token * count);
    if (prepared_token != token) kernel.prepare(weight, x + token * weight.columns, count, prepared);
    prepared_token = token;
    for (int64_t tile = first_tile; tile < std::min(tiles, first_tile + task_tiles); ++tile) {
      kernel.multiply(weight, tile, prepared, count, y + token * weight.rows);
    }
  });
}

FactorType factor_type(ffi::DataType type) {
  switch (type) {
    case ffi::F32: return FactorType::kFloat32;
    case ffi::F16: return FactorType::kFloat16;
    case ffi::BF16: return FactorType::kBfloat16;
    case ffi::S8: return FactorType::kInt8;
    default: return FactorType::kAbsent;
  }
}

// Takes scales, biases, super scales and super biases, those that the weight has. False if they do not fit
// it.
bool read_factors(const ffi::RemainingArgs& buffers, Weight& weight) {
  const auto first = buffers.get<ffi::AnyBuffer>(0);
  if (!first.has_value()) return false;
  const bool two_levels = first->element_type() == ffi::S8;
  const size_t per_level = two_levels ? buffers.size() / 2 : buffers.size();
  if (per_level > 2 || (two_levels && (buffers.size() % 2 || weight.columns % kSuperGroupColumns)))
    return false;

  Factors* const slots[2][2] = {{&weight.scales, &weight.biases},
                                {&weight.super_scales, &weight.super_biases}};
  const int64_t padded_rows = divide_up(weight.rows, weight.tile_rows) * weight.tile_rows;
  for (size_t i = 0; i < buffers.size(); ++i) {
    const auto buffer = buffers.get<ffi::AnyBuffer>(i);
    if (!buffer.has_value()) return false;
    const bool is_super = i >= per_level;
    const FactorType type = factor_type(buffer->element_type());
    const int64_t groups = is_super ? weight.columns / kSuperGroupColumns : weight.groups;
    if (type == FactorType::kAbsent || (type == FactorType::kInt8) != (two_levels && !is_super)) return false;
    if (int64_t(buffer->element_count()) != padded_rows * groups) return false;
    *slots[is_super][i % per_level] = {buffer->untyped_data(), type};
  }
  return true;
}

bool has_kernel(const Weight& weight) {
  const bool tall = weight.tile_rows == kTallTileRows;
  if (!tall && weight.tile_rows != kShortTileRows) return false;
  if (weight.bits < 1 || weight.bits > (tall ? 1 : 8)) return false;
  if (weight.group_size < 1 || weight.columns < 1 || weight.columns % weight.group_size) return false;
  return weight.group_size == weight.columns || weight.group_size % (tall ? 32 : 16) == 0;
}

ffi::Error handle(ffi::ThreadPool pool, ffi::BufferR2<ffi::F32> x, ffi::Buffer<ffi::U8> codes,
                  ffi::RemainingArgs factors, ffi::ResultBufferR2<ffi::F32> y, int64_t bits, int64_t step,
                  int64_t offset, int64_t group_size, int64_t tile_rows, bool round_activations,
                  int64_t instruction_set) {
  const int64_t tokens = x.dimensions()[0];
  Weight weight;
  weight.codes = codes.typed_data();
  weight.rows = y->dimensions()[1];
  weight.columns = x.dimensions()[1];
  weight.blocks = divide_up(weight.columns, kBlockColumns);
  weight.group_size = group_size;
  weight.tile_rows = tile_rows;
  weight.bits = bits;
  weight.step = step;
  weight.offset = offset;

  if (instruction_set < 0 || instruction_set >= jaxq_instruction_sets()) {
    return ffi::Error::InvalidArgument("jaxq_matmul: this CPU lacks the instruction set");
  }
  if (!has_kernel(weight)) {
    return ffi::Error::InvalidArgument("jaxq_matmul: no kernel reads these bits, groups and tiles");
  }
  weight.groups = weight.columns / group_size;
  if (y->dimensions()[0] != tokens ||
      int64_t(codes.element_count()) != divide_up(weight.rows, weight.tile_rows) * tile_bytes(weight)) {
    return ffi::Error::InvalidArgument("jaxq_matmul: the codes do not fit the shapes of x and the product");
  }
  if (!read_factors(factors, weight)) {
    return ffi::Error::InvalidArgument("jaxq_matmul: the scales or biases have the wrong size or type");
  }
  if (tokens > 0 && weight.rows > 0) {
    const Kernel kernel = kKernels[instruction_set](weight, round_activations);
    multiply(kernel, weight, x.typed_data(), tokens, y->typed_data(), pool);
  }
  return ffi::Error::Success();
}

}  // namespace
}  // namespace jaxq

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxq_matmul, jaxq::handle,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Arg<xla::ffi::BufferR2<xla::ffi::F32>>()
                                  .Arg<xla::ffi::Buffer<xla::ffi::U8>>()
                                  .RemainingArgs()
                                  .Ret<xla::ffi::BufferR2<xla::ffi::F32>>()
                                  .Attr<int64_t>("bits")
                                  .Attr<int64_t>("step")
                                  .Attr<int64_t>("offset")
                                  .Attr<int64_t>("group_size")
                                  .Attr<int64_t>("tile_rows")
                                  .Attr<bool>("round_activations")
                                  .Attr<int64_t>("instruction_set"));

#pragma GCC visibility pop
