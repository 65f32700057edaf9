// The entry point for XLA. A call takes some microseconds, so it stays on its own thread.

#include "backends/native/workspace.h"
#include "kernel.h"
#include "xla/ffi/api/ffi.h"

namespace jaxq::feedback {
namespace {

namespace ffi = xla::ffi;

using Matrix = ffi::BufferR2<ffi::F32>;
using Vector = ffi::BufferR1<ffi::F32>;
using Indices = ffi::BufferR1<ffi::S32>;

constexpr Kernel* kKernels[] = {JAXQ_KERNELS};

thread_local Workspace space;

bool has_shape(const Matrix& matrix, int64_t height, int64_t width) {
  return matrix.dimensions()[0] == height && matrix.dimensions()[1] == width;
}

ffi::Error handle(Matrix original, Matrix wanted, Matrix inner, Vector pivots, Matrix scales, Matrix biases,
                  ffi::Result<Indices> best, ffi::Result<Matrix> errors, float lowest, float highest,
                  int64_t instruction_set) {
  if (instruction_set < 0 || instruction_set >= jaxq_instruction_sets()) {
    return ffi::Error::InvalidArgument("this CPU lacks the instruction set");
  }
  const int64_t columns = pivots.dimensions()[0], rows = best->dimensions()[0], grids = scales.dimensions()[0];
  if (grids < 1 || !has_shape(original, columns, rows) || !has_shape(wanted, columns, rows) ||
      !has_shape(*errors, columns, rows) || !has_shape(inner, columns, columns) || !has_shape(scales, grids, rows) ||
      !has_shape(biases, grids, rows)) {
    return ffi::Error::InvalidArgument("the operands of error feedback do not fit one another");
  }
  const Operands in{original.typed_data(), wanted.typed_data(), inner.typed_data(), pivots.typed_data(),
                    scales.typed_data(), biases.typed_data(), best->typed_data(), errors->typed_data(),
                    columns, rows, grids, lowest, highest};
  kKernels[instruction_set](in, space.floats(scratch_words(columns)));
  return ffi::Error::Success();
}

auto binding() {
  return ffi::Ffi::Bind()
      .Arg<Matrix>()
      .Arg<Matrix>()
      .Arg<Matrix>()
      .Arg<Vector>()
      .Arg<Matrix>()
      .Arg<Matrix>()
      .Ret<Indices>()
      .Ret<Matrix>()
      .Attr<float>("lowest")
      .Attr<float>("highest")
      .Attr<int64_t>("instruction_set");
}

}  // namespace
}  // namespace jaxq::feedback

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxq_error_feedback, jaxq::feedback::handle, jaxq::feedback::binding());
#pragma GCC visibility pop
