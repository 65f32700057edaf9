// Divides the products of one call into tasks, and runs them.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "backends/native/team.h"
#include "backends/native/workspace.h"
#include "finished.h"
#include "operands.h"

namespace jaxq {
namespace {

// Bytes of codes times tokens: a few microseconds' work, which is worth the cost of sharing it.
constexpr int64_t kTaskSize = 16 << 10;

// Kernels take up to this many tokens side by side.
constexpr int64_t kBatchUnit = 8;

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

// One of the weights that a call multiplies `x` by. A `partner` is another of the same form, whose products
// only the epilogue sees.
struct Multiplication {
  Weight weight;
  Operands operands;
  Kernel for_batches, for_lone_tokens;
  Plan plan;
  const Weight* partner = nullptr;

  // False if none reads the weight.
  bool choose_kernels(int64_t instruction_set, Arithmetic arithmetic) {
    for_batches = kKernels[instruction_set](weight, arithmetic, false);
    for_lone_tokens = kKernels[instruction_set](weight, arithmetic, true);
    return for_batches.multiply;
  }
};

// The tasks of one batch with one weight, each of which is a few tiles. Runs whose tokens are prepared alike
// have the same `preparation`.
struct Run {
  const Multiplication* multiplication;
  const Batch* batch;
  const Kernel* kernel;
  int64_t index, task_tiles, first_task, preparation;
};

// In the order of their tokens, so that a thread prepares those once for all the weights.
std::vector<Run> plan_runs(const std::vector<Multiplication>& multiplications, int64_t& tasks) {
  std::vector<Run> runs;
  for (const Multiplication& one : multiplications) {
    for (const Batch& batch : one.plan.batches) {
      const Kernel* kernel = batch.count == 1 ? &one.for_lone_tokens : &one.for_batches;
      const int64_t calls = divide_up(kTaskSize, tile_bytes(one.weight) * kernel->tiles * batch.count);
      runs.push_back({&one, &batch, kernel, &one - multiplications.data(), calls * kernel->tiles, 0, 0});
    }
  }
  const auto is_earlier = [](const Run& a, const Run& b) { return a.batch->start < b.batch->start; };
  if (!std::is_sorted(runs.begin(), runs.end(), is_earlier)) std::stable_sort(runs.begin(), runs.end(), is_earlier);
  const Run* last = nullptr;
  for (Run& run : runs) {
    const bool is_alike = last && last->kernel->prepare == run.kernel->prepare &&
                          last->batch->start == run.batch->start && last->batch->count == run.batch->count;
    run.preparation = is_alike ? last->preparation : &run - runs.data();
    run.first_task = tasks;
    // An expert that starts inside a tile may reach into one more.
    const int64_t rows = run.multiplication->operands.rows, tile_rows = run.multiplication->weight.tile_rows;
    tasks += divide_up(divide_up(rows, tile_rows) + (rows % tile_rows != 0), run.task_tiles);
    last = &run;
  }
  return runs;
}

// Each thread prepares the tokens that it needs for itself, which spares a barrier and keeps them in its
// cache.
thread_local Workspace workspace, partner_space;

void multiply_tiles(const Run& run, const Weight& weight, int64_t first_tile, int64_t end_tile,
                    const void* prepared, const Products& y) {
  const int count = run.batch->count;
  for (int64_t tile = first_tile; tile < end_tile; tile += run.kernel->tiles) {
    // The products lie a row of `y` apart, which the hardware does not foresee.
    const int64_t row = std::max<int64_t>(0, tile * weight.tile_rows - y.first_row);
    for (int own = 0; own < run.kernel->tiles * weight.tile_rows; own += kLineRows) {
      for (int i = 0; i < count; ++i) __builtin_prefetch(y.tokens[i] + row + own, 0, 2);
    }
    run.kernel->multiply(weight, tile, prepared, count, y);
  }
}

template <typename Fusion>
void run_task(const Run& run, int64_t task, const Fusion& fusion, int64_t& prepared_for) {
  const Multiplication& one = *run.multiplication;
  const Weight& weight = one.weight;
  const Operands& operands = one.operands;
  const Batch& batch = *run.batch;
  const int64_t* order = one.plan.order.data() + batch.start;
  const int64_t rows = operands.rows, expert_row = batch.expert * rows;
  const int64_t first_tile = expert_row / weight.tile_rows + task * run.task_tiles;
  const int64_t end_tile = std::min(first_tile + run.task_tiles, divide_up(expert_row + rows, weight.tile_rows));
  if (first_tile >= end_tile) return;

  void* prepared = workspace.bytes(run.kernel->prepared_bytes_per_token * batch.count);
  if (prepared_for != run.preparation) {
    const float* x[kMostTokens];
    for (int i = 0; i < batch.count; ++i) x[i] = operands.x + order[i] / operands.sharing * weight.columns;
    fusion.prologue(x, batch.count, weight.columns);
    run.kernel->prepare(weight, x, batch.count, prepared);
    prepared_for = run.preparation;
  }
  float *y[kMostTokens], *partners[kMostTokens];
  for (int i = 0; i < batch.count; ++i) y[i] = operands.y + order[i] * rows;
  multiply_tiles(run, weight, first_tile, end_tile, prepared, {y, expert_row, rows});

  const int64_t first_row = std::max<int64_t>(0, first_tile * weight.tile_rows - expert_row);
  const int64_t task_rows = std::min(rows, end_tile * weight.tile_rows - expert_row) - first_row;
  if (one.partner) {
    float* const products = partner_space.floats(batch.count * task_rows);
    for (int i = 0; i < batch.count; ++i) partners[i] = products + i * task_rows;
    multiply_tiles(run, *one.partner, first_tile, end_tile, prepared, {partners, expert_row + first_row, task_rows});
  }
  fusion.epilogue(run.index, {y, partners, order, batch.count, first_row, task_rows});
}

// `fusion.prologue` may put other inputs in the place of some tokens'. `fusion.epilogue` is given each task's
// products, with the index of their multiplication.
template <typename Fusion>
void multiply_all(ffi::ThreadPool& pool, const std::vector<Multiplication>& multiplications, const Fusion& fusion) {
  int64_t tasks = 0;
  const std::vector<Run> runs = plan_runs(multiplications, tasks);
  run_tasks(pool, tasks, [&](int64_t index, int64_t& prepared_for) {
    const auto starts_later = [](int64_t task, const Run& run) { return task < run.first_task; };
    const Run& run = std::upper_bound(runs.begin(), runs.end(), index, starts_later)[-1];
    run_task(run, index - run.first_task, fusion, prepared_for);
  });
}

}  // namespace
}  // namespace jaxq
