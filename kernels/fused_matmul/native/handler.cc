// The entry point for XLA: the packed matmul's tasks, each with its part of the prologue and the epilogue.

#include "backends/native/float_buffers.h"
#include "kernel.h"
#include "matmul/native/tasks.h"

namespace jaxq::fused {
namespace {

constexpr MakeKernel* kFusedKernels[] = {JAXQ_KERNELS};

thread_local Workspace normed_space;

struct Fusion {
  Kernel kernel;
  Norm norm;
  std::vector<Epilogue> epilogues;

  void prologue(const float** x, int64_t tokens, int64_t columns) const {
    if (!norm.weight.values) return;
    float* normed = normed_space.floats(tokens * columns);
    for (int64_t i = 0; i < tokens; ++i, normed += columns) {
      kernel.normalize(norm, x[i], columns, normed);
      x[i] = normed;
    }
  }

  void epilogue(size_t index, const Finished& finished) const {
    const Epilogue& own = epilogues[index];
    if (own.gating != Gating::kNone || own.addends[0].floats.values) kernel.finish(own, finished);
  }
};

bool read_addend(const ffi::RemainingArgs& buffers, size_t index, int64_t tokens, int64_t rows, Addend& addend) {
  const auto buffer = buffers.get<ffi::AnyBuffer>(index);
  if (!buffer.has_value()) return false;
  const bool is_by_token = buffer->dimensions().size() == 2;
  const std::optional<Floats> floats = read_floats(*buffer, is_by_token ? tokens * rows : rows);
  if (floats) addend = {*floats, is_by_token ? rows : 0};
  return floats.has_value();
}

// `buffers` has the weights' arrays, and then each weight's addend. An empty gain or addend is none.
// There is a result for each weight, or with `gating` one for both, which must then be alike.
ffi::Error handle(ffi::ThreadPool pool, ffi::BufferR2<ffi::F32> x, ffi::AnyBuffer gain, ffi::RemainingArgs buffers,
                  ffi::RemainingRets results, ffi::Span<const int32_t> forms, ffi::Span<const float> levels,
                  int64_t arithmetic, int64_t instruction_set, float epsilon, float offset, int64_t gating) {
  if (!can_run(instruction_set, Arithmetic(arithmetic))) return refuse("this CPU lacks the instruction set");
  const int64_t tokens = x.dimensions()[0], columns = x.dimensions()[1];
  const size_t outputs = results.size(), weights = gating ? 2 : outputs;
  const std::optional<Floats> norm_weight = read_floats(gain, columns);
  if (!norm_weight || buffers.size() < weights || (gating && outputs != 1)) return refuse("the fusion does not fit");

  Fusion fusion{kFusedKernels[instruction_set](), {*norm_weight, epsilon, offset}, {outputs, {{}, Gating(gating)}}};
  WeightReader reader(buffers, forms, levels);
  std::vector<Multiplication> multiplications(outputs);
  Weight partner;
  for (size_t index = 0; index < outputs; ++index) {
    Multiplication& one = multiplications[index];
    auto y = results.get<ffi::BufferR2<ffi::F32>>(index);
    if (!y.has_value() || (*y)->dimensions()[0] != tokens) return refuse("a result does not fit x");
    const int64_t rows = (*y)->dimensions()[1];
    if (const char* fault = reader.read(rows, columns, one.weight)) return refuse(fault);
    if (!one.choose_kernels(instruction_set, Arithmetic(arithmetic))) return refuse("no kernel reads a weight");
    one.operands = {x.typed_data(), (*y)->typed_data(), tokens, 1, rows};
    one.plan = plan_for_one_matrix(one.operands, one.for_batches.most_tokens);
    for (size_t half = 0; half < weights / outputs; ++half) {
      Addend& addend = fusion.epilogues[index].addends[half];
      const size_t place = buffers.size() - weights + index + half;
      if (!read_addend(buffers, place, tokens, rows, addend)) return refuse("an addend does not fit its product");
    }
    if (!gating) continue;
    if (const char* fault = reader.read(rows, columns, partner)) return refuse(fault);
    const auto multiply = kKernels[instruction_set](partner, Arithmetic(arithmetic), false).multiply;
    if (multiply != one.for_batches.multiply) return refuse("the gate and its partner are not alike");
    one.partner = &partner;
  }
  multiply_all(pool, multiplications, fusion);
  return ffi::Error::Success();
}

}  // namespace
}  // namespace jaxq::fused

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxq_fused_matmul, jaxq::fused::handle,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Arg<xla::ffi::BufferR2<xla::ffi::F32>>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<xla::ffi::Span<const int32_t>>("forms")
                                  .Attr<xla::ffi::Span<const float>>("levels")
                                  .Attr<int64_t>("arithmetic")
                                  .Attr<int64_t>("instruction_set")
                                  .Attr<float>("epsilon")
                                  .Attr<float>("offset")
                                  .Attr<int64_t>("gating"));

#pragma GCC visibility pop
