// What the entry point and the kernels share.
//
// Keys are cut into segments at fixed positions. A row's sums over a segment start from zero and run in one
// order, and its segments are merged first to last. So its bits depend neither on the other rows, nor on where
// a prompt was cut into steps, nor on the threads.
#pragma once

#include <cstdint>

namespace jaxq::paged {

constexpr int kSegmentKeys = 128;
constexpr int kBlockKeys = 32;  // a block of keys or values, widened to floats, stays in the first-level cache
constexpr int kWidthMultiple = 32;
constexpr int kLineFloats = 16;

enum class Element { kFloat32, kBfloat16, kFloat16, kInt8 };

// What is done to float keys as they are read. In the order of `Precision`.
enum class Rounding { kNone, kInt8, kFp8 };

// Keys and values are `[pages, heads, page_size, width]`, and their scales, which only int8 has, lack the width.
struct Cache {
  const void *keys, *values;
  const float *key_scales, *value_scales;
  int64_t heads, page_size, width;
  Element element;
  Rounding rounding;
};

// Some rows of one sequence and head. Row `r` sees the keys before `start + (first_row + r) / group + 1`.
struct Tile {
  const float *rows, *scales;
  float* output;
  const int32_t* pages;
  int64_t head, start, first_row, group;
  int64_t keys;  // that the last row sees
  int count;
};

// A row's sums are `width` weighted values, then the peak logit, then the total weight, in whole lines.
constexpr int64_t sums_floats(int64_t width) { return width + kLineFloats; }

// Two blocks, and each row's logits.
constexpr int64_t scratch_floats(int64_t width, int rows) { return 2 * kBlockKeys * width + rows * kSegmentKeys; }

struct Kernel {
  // Writes each row's sums over one segment.
  void (*sum_segment)(const Cache& cache, const Tile& tile, int64_t segment, float* scratch, float* sums);
  // Adds the sums over the next segment to those over all before it.
  void (*merge)(int64_t width, int rows, const float* next, float* sums);
  // Writes the tile's output.
  void (*finish)(int64_t width, const Tile& tile, const float* sums);
};

// `kernels.cc`, compiled once for each instruction set.
Kernel portable_kernel();
Kernel avx2_kernel();
Kernel avx512_kernel();

}  // namespace jaxq::paged
