// The entry point for XLA: checks a call, and makes a task of each sequence's heads.

#include <algorithm>
#include <vector>

#include "kernel.h"
#include "backends/native/instruction_sets.h"
#include "backends/native/team.h"
#include "backends/native/workspace.h"
#include "spans.h"

namespace jaxq::delta {
namespace {

namespace ffi = xla::ffi;

using Pool = ffi::BufferR4<ffi::F32>;
using Vectors = ffi::BufferR3<ffi::F32>;
using Gates = ffi::BufferR2<ffi::F32>;

constexpr decltype(&portable_kernel) kKernels[] = {JAXQ_KERNELS};

thread_local Workspace task_space;

ffi::Error invalid(const char* reason) {
  return ffi::Error::InvalidArgument(std::string("jaxq_delta_rule: ") + reason);
}

// `pool` is `updated` itself. The output of padding tokens is left as it is.
ffi::Error handle(ffi::ThreadPool threads, Pool pool, Vectors q, Vectors k, Vectors v, Gates log_decay, Gates beta,
                  Table slots, Integers offsets, Integers starts, Integers counts, ffi::Result<Vectors> output,
                  ffi::Result<Pool> updated, int64_t instruction_set) {
  if (instruction_set < 0 || instruction_set >= jaxq_instruction_sets()) {
    return invalid("this CPU lacks the instruction set");
  }
  const auto shape = pool.dimensions();
  const int64_t token_count = v.dimensions()[0], key_heads = k.dimensions()[1], heads = shape[1];
  const size_t gates = token_count * heads;
  if (pool.typed_data() != updated->typed_data() || shape[3] % kWidthMultiple || key_heads < 1 || heads % key_heads ||
      !(q.dimensions() == k.dimensions()) || int64_t(k.element_count()) != token_count * key_heads * shape[2] ||
      v.element_count() != gates * shape[3] || !(v.dimensions() == output->dimensions()) ||
      log_decay.element_count() != gates || beta.element_count() != gates) {
    return invalid("the tokens do not fit the pool");
  }
  const auto spans = read_spans(slots, offsets, starts, counts, token_count, shape[0]);
  if (!spans) return invalid("a sequence lies outside the step's tokens or the pool");
  const Tokens tokens{q.typed_data(), k.typed_data(), v.typed_data(), log_decay.typed_data(), beta.typed_data(),
                      output->typed_data(), key_heads, heads, shape[2], shape[3]};
  const int64_t size = shape[2] * shape[3];

  std::vector<size_t> firsts;  // Each sequence's first span.
  for (size_t index = 0; index < spans->size(); ++index) {
    if (!(*spans)[index].follows) firsts.push_back(index);
  }
  const Kernel kernel = kKernels[instruction_set]();
  run_tasks(threads, firsts.size() * heads, [&](int64_t task, int64_t&) {
    const int64_t head = task % heads;
    const auto state = [&](int64_t slot) { return updated->typed_data() + (slot * heads + head) * size; };
    auto span = spans->begin() + firsts[task / heads];
    if (span->start == 0) std::fill_n(state(span->target), size, 0.f);
    do {
      const Run run{state(span->source), state(span->target), head, span->offset, span->start, span->count};
      kernel.advance(tokens, run, task_space.floats(scratch_floats(shape[2], shape[3])));
    } while (++span != spans->end() && span->follows);
  });
  return ffi::Error::Success();
}

auto binding() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Arg<Pool>()
      .Arg<Vectors>()
      .Arg<Vectors>()
      .Arg<Vectors>()
      .Arg<Gates>()
      .Arg<Gates>()
      .Arg<Table>()
      .Arg<Integers>()
      .Arg<Integers>()
      .Arg<Integers>()
      .Ret<Vectors>()
      .Ret<Pool>()
      .Attr<int64_t>("instruction_set");
}

}  // namespace
}  // namespace jaxq::delta

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxq_delta_rule, jaxq::delta::handle, jaxq::delta::binding());
#pragma GCC visibility pop
