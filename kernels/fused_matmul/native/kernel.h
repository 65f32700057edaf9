// What the entry point and the kernels share.
#pragma once

#include "backends/native/floats.h"
#include "backends/native/instruction_sets.h"
#include "matmul/native/finished.h"

namespace jaxq::fused {

// `cpu.py` mirrors it.
enum class Gating { kNone, kSilu, kGelu };

// `[tokens, rows]`, or with a `stride` of zero one row for all tokens.
struct Addend {
  Floats floats;
  int64_t stride = 0;
};

// The second addend is that of the gate's partner.
struct Epilogue {
  Addend addends[2];
  Gating gating;
};

struct Kernel {
  void (*normalize)(const Norm& norm, const float* x, int64_t length, float* normed);
  void (*finish)(const Epilogue& epilogue, const Finished& products);
};

// `kernels.cc`, compiled once for each instruction set.
using MakeKernel = Kernel();
MakeKernel JAXQ_KERNELS;

}  // namespace jaxq::fused
