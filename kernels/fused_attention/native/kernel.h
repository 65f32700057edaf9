// What the entry point and the kernels share.
#pragma once

#include "backends/native/floats.h"
#include "paged_attention/native/kernel.h"

namespace jaxq::rotary {

// As `AttentionStep` in `step.py`. Heads are as wide as the cache's. Any array after `sin` may be null.
struct Step {
  const float *q, *k, *v, *cos, *sin, *query_scales, *sinks, *key_offset, *key_spread;
  Norm q_norm, k_norm;
  int64_t group, pairs;
  float scale;
};

// The arrays of `paged::Queries` and `paged::Cache` that a step fills.
struct Written {
  float *queries, *sinks;
  void *keys, *values;
  float *key_scales, *value_scales;
};

// Makes one token's queries, and writes its keys and values to the slot `position` of `page`. `scratch` has
// room for a head.
using PrepareToken = void(const Step& step, const paged::Cache& cache, int64_t token, int64_t page, int64_t position,
                          float* scratch, const Written& written);

// `kernels.cc`, compiled once for each instruction set.
PrepareToken JAXQ_KERNELS;

}  // namespace jaxq::rotary
