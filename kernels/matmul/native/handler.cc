// The entry point for XLA, of the packed and the grouped matmul: checks a call, and divides it into tasks.

#include <algorithm>
#include <numeric>
#include <vector>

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

// Kernels take up to this many tokens side by side.
constexpr int64_t kBatchUnit = 8;

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

int64_t tile_bytes(const Weight& weight) {
  return weight.tile_rows * weight.blocks * kBlockColumns * weight.bits / 8;
}

// Product `i` is row `i / sharing` of `x` times one expert's `rows`, and is row `i` of `y`.
struct Operands {
  const float* x;
  float* y;
  int64_t products, sharing, rows;
};

// Some products with the same expert: `count` entries of `Plan::order`, from `start` on.
struct Batch {
  int64_t expert, start, count;
};

struct Plan {
  std::vector<int64_t> order;
  std::vector<Batch> batches;

  // Each batch reads the expert once, so they are few and of like size.
  void add_batches(int64_t expert, int64_t start, int64_t end, int64_t most) {
    if (start == end) return;
    const int64_t size =
        divide_up(divide_up(end - start, divide_up(end - start, most)), kBatchUnit) * kBatchUnit;
    for (; start < end; start += size) batches.push_back({expert, start, std::min(size, end - start)});
  }
};

Plan plan_for_one_matrix(const Operands& operands, int64_t most) {
  Plan plan{std::vector<int64_t>(operands.products), {}};
  std::iota(plan.order.begin(), plan.order.end(), 0);
  plan.add_batches(0, 0, operands.products, most);
  return plan;
}

// Sorts the products by expert. Those that name none are zeros, and are written here.
Plan plan_for_experts(const Operands& operands, const int32_t* chosen, int64_t experts, int64_t most) {
  const auto has_expert = [&](int64_t i) { return chosen[i] >= 0 && chosen[i] < experts; };
  std::vector<int64_t> starts(experts + 1);
  for (int64_t i = 0; i < operands.products; ++i) {
    if (has_expert(i)) ++starts[chosen[i] + 1];
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  Plan plan{std::vector<int64_t>(starts.back()), {}};
  for (int64_t expert = 0; expert < experts; ++expert) {
    plan.add_batches(expert, starts[expert], starts[expert + 1], most);
  }
  for (int64_t i = 0; i < operands.products; ++i) {
    if (has_expert(i)) {
      plan.order[starts[chosen[i]]++] = i;
    } else {
      std::fill_n(operands.y + i * operands.rows, operands.rows, 0.0f);
    }
  }
  return plan;
}

// Each thread prepares the tokens that it needs for itself, which spares a barrier and keeps them in its
// cache.
thread_local Workspace workspace;

// A task is a few tiles times a batch.
void multiply(const Kernel& kernel, const Weight& weight, const Operands& operands, const Plan& plan,
              ffi::ThreadPool& pool) {
  const int64_t batches = plan.batches.size(), rows = operands.rows;
  if (batches == 0) return;
  // An expert that starts inside a tile may reach into one more.
  const int64_t most_tiles = divide_up(rows, weight.tile_rows) + (rows % weight.tile_rows != 0);
  const int64_t task_tiles = divide_up(kTaskSize, tile_bytes(weight) * divide_up(plan.order.size(), batches));
  const int64_t batch_tasks = divide_up(most_tiles, task_tiles);

  run_tasks(pool, batches * batch_tasks, [&](int64_t index, int64_t& prepared_batch) {
    const Batch& batch = plan.batches[index / batch_tasks];
    const int64_t* order = plan.order.data() + batch.start;
    const int64_t first_row = batch.expert * rows;
    const int64_t first_tile = first_row / weight.tile_rows + index % batch_tasks * task_tiles;
    const int64_t end_tile = std::min(first_tile + task_tiles, divide_up(first_row + rows, weight.tile_rows));
    if (first_tile >= end_tile) return;

    void* prepared = workspace.bytes(kernel.prepared_bytes_per_token * batch.count);
    if (prepared_batch != batch.start) {
      const float* x[kMostTokens];
      for (int i = 0; i < batch.count; ++i) x[i] = operands.x + order[i] / operands.sharing * weight.columns;
      kernel.prepare(weight, x, batch.count, prepared);
      prepared_batch = batch.start;
    }
    float* y[kMostTokens];
    for (int i = 0; i < batch.count; ++i) y[i] = operands.y + order[i] * rows;
    for (int64_t tile = first_tile; tile < end_tile; ++tile) {
      // The products lie a row of `y` apart, which the hardware does not foresee.
      const int64_t row = std::max<int64_t>(0, tile * weight.tile_rows - first_row);
      for (int i = 0; i < batch.count; ++i) __builtin_prefetch(y[i] + row, 0, 2);
      kernel.multiply(weight, tile, prepared, batch.count, {y, first_row, rows});
    }
  });
}

int64_t factor_bytes(FactorType type) {
  if (type == FactorType::kFloat32) return 4;
  return type == FactorType::kFloat16 || type == FactorType::kBfloat16 ? 2 : 1;
}

// `types` says which of the five arrays the weight has, and `buffers` has those. False if they do not fit it.
bool read_factors(ffi::Span<const int32_t> types, const ffi::RemainingArgs& buffers, int64_t padded_rows,
                  Weight& weight) {
  Factors* const slots[] = {&weight.scales, &weight.biases, &weight.super_scales, &weight.super_biases,
                            &weight.zeros};
  if (types.size() != std::size(slots)) return false;
  size_t taken = 0;
  for (size_t i = 0; i < types.size(); ++i) {
    const FactorType type = FactorType(types[i]);
    if (type == FactorType::kAbsent) continue;
    const auto buffer = buffers.get<ffi::AnyBuffer>(taken++);
    const bool is_super = slots[i] == &weight.super_scales || slots[i] == &weight.super_biases;
    const int64_t count = padded_rows * (is_super ? weight.super_groups : weight.groups);
    if (!buffer.has_value() || int64_t(buffer->size_bytes()) != count * factor_bytes(type)) return false;
    *slots[i] = {buffer->untyped_data(), type};
  }
  // The kernels take the lower of two levels for bytes, and a single level for floats.
  const bool two_levels = weight.super_scales.values;
  const auto fits = [&](const Factors& lower, const Factors& upper) {
    return (factor_bytes(lower.type) == 1) == two_levels && (factor_bytes(upper.type) > 1) == two_levels;
  };
  return weight.scales.values && taken == buffers.size() && fits(weight.scales, weight.super_scales) &&
         (!weight.biases.values || fits(weight.biases, weight.super_biases));
}

void read_table(ffi::Span<const float> table, Weight& weight) {
  const bool is_whole = weight.reading == Reading::kByteTable || weight.reading == Reading::kShortTable;
  for (size_t code = 0; code < std::min<size_t>(table.size(), kTableLevels); ++code) {
    weight.table[code] = table[code];
    const int whole = is_whole ? int(table[code]) : 0;
    weight.table_bytes[0][code] = whole & 0xFF;
    weight.table_bytes[1][code] = whole >> 8;
  }
}

// `chosen` has an expert for each row of `y`, or is empty for a single matrix.
ffi::Error handle(ffi::ThreadPool pool, ffi::BufferR2<ffi::F32> x, ffi::BufferR1<ffi::S32> chosen,
                  ffi::Buffer<ffi::U8> codes, ffi::RemainingArgs factors, ffi::ResultBufferR2<ffi::F32> y,
                  int64_t experts, int64_t bits, int64_t reading, ffi::Span<const float> table, float step,
                  float offset, ffi::Span<const int32_t> factor_types, int64_t group_size,
                  int64_t super_groups, int64_t tile_rows, int64_t arithmetic, int64_t instruction_set) {
  const auto refuse = [](const char* cause) {
    return ffi::Error::InvalidArgument(std::string("jaxq_matmul: ") + cause);
  };
  const int64_t inputs = x.dimensions()[0], columns = x.dimensions()[1];
  const int64_t products = y->dimensions()[0], rows = y->dimensions()[1];
  if (instruction_set < 0 || instruction_set >= jaxq_instruction_sets() ||
      (Arithmetic(arithmetic) == Arithmetic::kInt8Vnni && !jaxq_has_vnni()) ||
      (Arithmetic(arithmetic) == Arithmetic::kBfloat16 && !jaxq_has_bfloat16())) {
    return refuse("this CPU lacks the instruction set");
  }
  if (columns < 1 || group_size < 1 || columns % group_size || super_groups < 1 ||
      columns / group_size % super_groups || (tile_rows != kShortTileRows && tile_rows != kTallTileRows)) {
    return refuse("the groups or the tiles do not fit the shapes");
  }
  Weight weight{};
  weight.codes = codes.typed_data();
  weight.columns = columns;
  weight.blocks = divide_up(columns, kBlockColumns);
  weight.group_size = group_size;
  weight.groups = columns / group_size;
  weight.super_groups = super_groups;
  weight.super_group_size = columns / super_groups;
  weight.tile_rows = tile_rows;
  weight.bits = bits;
  weight.reading = Reading(reading);
  weight.step = step;
  weight.offset = offset;
  read_table(table, weight);

  const int64_t tiles = divide_up(experts * rows, tile_rows);
  if (experts < 1 || int64_t(codes.element_count()) != tiles * tile_bytes(weight)) {
    return refuse("the codes do not fit the shapes of x and the product");
  }
  if (!read_factors(factor_types, factors, tiles * tile_rows, weight)) {
    return refuse("the scales or biases have the wrong size or type");
  }
  const Kernel kernel = kKernels[instruction_set](weight, Arithmetic(arithmetic));
  if (!kernel.multiply) return refuse("no kernel reads these codes, groups and tiles");
  if (products == 0 || rows == 0) return ffi::Error::Success();
  const int64_t choices = chosen.element_count();
  if (inputs == 0 || products % inputs || (choices != 0 && choices != products)) {
    return refuse("x, the choices and the product differ in their tokens");
  }

  const Operands operands{x.typed_data(), y->typed_data(), products, products / inputs, rows};
  const Plan plan = choices ? plan_for_experts(operands, chosen.typed_data(), experts, kernel.most_tokens)
                            : plan_for_one_matrix(operands, kernel.most_tokens);
  multiply(kernel, weight, operands, plan, pool);
  return ffi::Error::Success();
}

}  // namespace
}  // namespace jaxq

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxq_matmul, jaxq::handle,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Arg<xla::ffi::BufferR2<xla::ffi::F32>>()
                                  .Arg<xla::ffi::BufferR1<xla::ffi::S32>>()
                                  .Arg<xla::ffi::Buffer<xla::ffi::U8>>()
                                  .RemainingArgs()
                                  .Ret<xla::ffi::BufferR2<xla::ffi::F32>>()
                                  .Attr<int64_t>("experts")
                                  .Attr<int64_t>("bits")
                                  .Attr<int64_t>("reading")
                                  .Attr<xla::ffi::Span<const float>>("table")
                                  .Attr<float>("step")
                                  .Attr<float>("offset")
                                  .Attr<xla::ffi::Span<const int32_t>>("factor_types")
                                  .Attr<int64_t>("group_size")
                                  .Attr<int64_t>("super_groups")
                                  .Attr<int64_t>("tile_rows")
                                  .Attr<int64_t>("arithmetic")
                                  .Attr<int64_t>("instruction_set"));

#pragma GCC visibility pop
