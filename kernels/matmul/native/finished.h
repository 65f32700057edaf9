#pragma once

#include <cstdint>

namespace jaxq {

// What a task has just computed, while it is still in the cache: `rows` products from `first_row` on, for each
// of `tokens`. `partners` has those of the weight's partner, if it has one.
struct Finished {
  float* const* products;
  float* const* partners;
  const int64_t* tokens;
  int64_t count, first_row, rows;
};

}  // namespace jaxq
