// A tile's scales, in any of their stored forms, as a slope and an intercept for each group.
#pragma once

#include "tile.h"

namespace jaxq {
namespace {

// XLA's threads flush subnormal floats to zero, so none may arise on the way.
JAXQ_INLINE F32 from_e4m3(I32 bytes) {
  const F32 if_normal = F32(((bytes & 0x7F) << 20) + ((127 - 7) << 23));
  // With an exponent of zero the implied one is absent, and the rest counts double. Only then is this less.
  const F32 if_subnormal = multiply_add(if_normal, splat(2.0f), splat(-0x1p-6f));
  return F32(U32(minimum(if_normal, if_subnormal)) | (U32(bytes) & 0x80000000));
}

// Calls `use` with the factors as their own type, and a function that widens a vector of them.
template <typename Use>
JAXQ_INLINE void with_type(const Factors& factors, Use use) {
  const auto* bytes = static_cast<const int8_t*>(factors.values);
  const auto* shorts = static_cast<const uint16_t*>(factors.values);
  switch (factors.type) {
    case FactorType::kFloat32:
      return use(static_cast<const float*>(factors.values), [](auto* values) { return load<F32>(values); });
    case FactorType::kFloat16: return use(shorts, [](auto* values) { return load_float16(values); });
    case FactorType::kBfloat16: return use(shorts, [](auto* values) { return F32(load_uint16(values) << 16); });
    case FactorType::kInt8: return use(bytes, [](auto* values) { return to_float(load_int8(values)); });
    case FactorType::kUint8: return use(bytes, [](auto* values) { return to_float(load_int8(values) & 0xFF); });
    case FactorType::kE8m0: return use(bytes, [](auto* values) { return F32((load_int8(values) & 0xFF) << 23); });
    case FactorType::kE4m3: return use(bytes, [](auto* values) { return from_e4m3(load_int8(values)); });
    case FactorType::kAbsent: return;
  }
}

// One group of some rows, each lane a row. A code that is read as `n` stands for `n * slope + intercept`.
template <int kRows>
struct Affine {
  Affine() = default;
  JAXQ_INLINE Affine(const Affine& other) { *this = other; }

  // GCC's own copy moves 16 bytes at a time, and a wider load of those stalls until they reach the cache.
  JAXQ_INLINE Affine& operator=(const Affine& other) {
    JAXQ_UNROLL for (int vector = 0; vector < kRows / kLanes; ++vector) {
      slopes[vector] = other.slopes[vector];
      intercepts[vector] = other.intercepts[vector];
    }
    return *this;
  }

  F32 slopes[kRows / kLanes], intercepts[kRows / kLanes];
};

// Neighbouring groups of a band's rows, which lie in one super-group.
template <int kTileRows, int kTiles>
class GroupRun {
 public:
  static constexpr int kLongest = kTileRows == kShortTileRows ? 16 : 4;
  Affine<kTiles * kTileRows> affines[kLongest];
  int count = 0;

  JAXQ_INLINE GroupRun(const Weight& weight, const Band<kTiles>& band, float origin)
      : weight_(weight), band_(band), level_at_origin_(origin * weight.step - weight.offset) {}

  void skip(int64_t groups) {
    first_ = groups;
    super_group_ = groups * weight_.group_size / weight_.super_group_size;
  }

  // Gives the first of `affines` to use. After the row's last run, that is its last group again.
  __attribute__((noinline)) const Affine<kTiles * kTileRows>* widen_next() {
    const Weight& weight = weight_;
    if (first_ + count == weight.groups) return affines + count - 1;
    first_ += count;
    if (first_ == (super_group_ + 1) * per_super_group_) ++super_group_;
    const int groups = count = smaller<int64_t>(kLongest, (super_group_ + 1) * per_super_group_ - first_);

    F32 upper[kVectors], steps[kVectors], levels[kVectors];
    const auto read_upper = [&](const Factors& factors) {
      for (F32& value : upper) value = splat(1.0f);
      read(factors, weight.super_groups, super_group_, 1, [&](int, int vector, F32 value) { upper[vector] = value; });
    };
    const auto read_lower = [&](const Factors& factors, auto use) { read(factors, weight.groups, first_, groups, use); };
    read_upper(weight.super_scales);
    JAXQ_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
      steps[vector] = upper[vector] * weight.step;
      levels[vector] = upper[vector] * level_at_origin_;
    }
    read_lower(weight.scales, [&](int group, int vector, F32 scale) {
      affines[group].slopes[vector] = scale * steps[vector];
      affines[group].intercepts[vector] = scale * levels[vector];
    });
    if (weight.biases.values) {
      read_upper(weight.super_biases);
      read_lower(weight.biases, [&](int group, int vector, F32 bias) {
        affines[group].intercepts[vector] = multiply_add(bias, upper[vector], affines[group].intercepts[vector]);
      });
    } else if (weight.zeros.values) {
      const float per_step = -1 / weight.step;
      read_lower(weight.zeros, [&](int group, int vector, F32 zero) {
        auto& affine = affines[group];
        affine.intercepts[vector] = multiply_add(zero * per_step, affine.slopes[vector], affine.intercepts[vector]);
      });
    }
    return affines;
  }

 private:
  static constexpr int kTileVectors = kTileRows / kLanes, kVectors = kTiles * kTileVectors;

  // Calls `use(group, vector, values)` for `groups` of a row's `width`, and fetches the next band's.
  template <typename Use>
  JAXQ_INLINE void read(const Factors& factors, int64_t width, int64_t first, int groups, Use use) const {
    with_type(factors, [&](auto* values, auto widen) __attribute__((always_inline)) {
      constexpr int kGroupBytes = kTileRows * sizeof *values;
      decltype(values) starts[kTiles];
      JAXQ_UNROLL for (int tile = 0; tile < kTiles; ++tile) {
        starts[tile] = values + (band_.tiles[tile] * width + first) * kTileRows;
      }
#pragma GCC unroll 1
      for (int byte = 0; byte < groups * kGroupBytes; byte += kLineBytes) {
        JAXQ_UNROLL for (auto* start : starts) prefetch_near(start, kTiles * width * kGroupBytes + byte);
      }
#pragma GCC unroll 1
      for (int group = 0; group < groups; ++group) {
        JAXQ_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
          use(group, vector, widen(starts[vector / kTileVectors] + group * kTileRows + vector % kTileVectors * kLanes));
        }
      }
    });
  }

  const Weight& weight_;
  const Band<kTiles> band_;
  const float level_at_origin_;
  const int64_t per_super_group_ = weight_.groups / weight_.super_groups;
  int64_t first_ = 0, super_group_ = 0;
};

// Walks along a band's columns. It widens a run of groups at a time, which keeps the many forms of scale out of
// the kernels' loops.
template <int kTileRows, int kTiles = 1>
class Groups {
 public:
  // Codes are counted from `origin`.
  JAXQ_INLINE Groups(const Weight& weight, const Band<kTiles>& band, float origin = 0)
      : group_size_(weight.group_size), run_(weight, band, origin) {}

  // Passes over the groups before this column. Only at the start.
  void skip_to(int64_t column) {
    run_.skip(column / group_size_);
    end_ = column / group_size_ * group_size_;
  }

  // Columns must come in order and skip no group. Padding belongs to the last group. The next call may
  // overwrite the result.
  JAXQ_INLINE const Affine<kTiles * kTileRows>& at(int64_t column) {
    if (column >= end_) {
      end_ += group_size_;
      if (__builtin_expect(next_ == stop_, false)) {
        next_ = run_.widen_next();
        stop_ = run_.affines + run_.count;
      }
      ++next_;
    }
    return next_[-1];
  }

 private:
  const int64_t group_size_;
  int64_t end_ = 0;
  const Affine<kTiles * kTileRows>*next_ = nullptr, *stop_ = nullptr;
  GroupRun<kTileRows, kTiles> run_;
};

}  // namespace
}  // namespace jaxq
