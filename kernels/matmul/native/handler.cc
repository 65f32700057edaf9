// The entry point for XLA, of the packed and the grouped matmul: checks a call, and plans it.

#include "tasks.h"

namespace jaxq {
namespace {

struct Unfused {
  void prologue(const float**, int64_t, int64_t) const {}
  void epilogue(size_t, const Finished&) const {}
};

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

// There is a result for each weight. `chosen` has an expert for each of its rows, or is empty for one matrix.
ffi::Error handle(ffi::ThreadPool pool, ffi::BufferR2<ffi::F32> x, ffi::BufferR1<ffi::S32> chosen,
                  ffi::RemainingArgs buffers, ffi::RemainingRets results, int64_t experts,
                  ffi::Span<const int32_t> forms, ffi::Span<const float> levels, int64_t arithmetic,
                  int64_t instruction_set) {
  if (!can_run(instruction_set, Arithmetic(arithmetic))) return refuse("this CPU lacks the instruction set");
  const int64_t inputs = x.dimensions()[0], columns = x.dimensions()[1], choices = chosen.element_count();
  WeightReader reader(buffers, forms, levels);
  std::vector<Multiplication> multiplications(results.size());
  for (size_t index = 0; index < results.size(); ++index) {
    Multiplication& one = multiplications[index];
    auto y = results.get<ffi::BufferR2<ffi::F32>>(index);
    if (!y.has_value() || experts < 1) return refuse("a product is not a matrix of floats");
    const int64_t products = (*y)->dimensions()[0], rows = (*y)->dimensions()[1];
    if (const char* fault = reader.read(experts * rows, columns, one.weight)) return refuse(fault);
    if (!one.choose_kernels(instruction_set, Arithmetic(arithmetic))) {
      return refuse("no kernel reads these codes, groups and tiles");
    }
    if (products == 0 || rows == 0) continue;
    if (inputs == 0 || products % inputs || (choices != 0 && choices != products)) {
      return refuse("x, the choices and the product differ in their tokens");
    }
    one.operands = {x.typed_data(), (*y)->typed_data(), products, products / inputs, rows};
    const int64_t most = one.for_batches.most_tokens;
    one.plan = choices ? plan_for_experts(one.operands, chosen.typed_data(), experts, most)
                       : plan_for_one_matrix(one.operands, most);
  }
  multiply_all(pool, multiplications, Unfused{});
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
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<int64_t>("experts")
                                  .Attr<xla::ffi::Span<const int32_t>>("forms")
                                  .Attr<xla::ffi::Span<const float>>("levels")
                                  .Attr<int64_t>("arithmetic")
                                  .Attr<int64_t>("instruction_set"));

#pragma GCC visibility pop
