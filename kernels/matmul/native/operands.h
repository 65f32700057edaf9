// A call's weights, read from its buffers and attributes, and checked.
#pragma once

#include <algorithm>
#include <cstring>

#include "kernel.h"
#include "xla/ffi/api/ffi.h"

namespace jaxq {
namespace {

namespace ffi = xla::ffi;

constexpr ChooseKernel* kKernels[] = {JAXQ_KERNELS};

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

int64_t tile_bytes(const Weight& weight) {
  return weight.tile_rows * weight.blocks * kBlockColumns * weight.bits / 8;
}

int64_t factor_bytes(FactorType type) {
  if (type == FactorType::kFloat32) return 4;
  return type == FactorType::kFloat16 || type == FactorType::kBfloat16 ? 2 : 1;
}

// What `cpu.py` says of each weight. The types are those of the five arrays of factors.
struct Form {
  int32_t bits, reading, group_size, super_groups, tile_rows, factor_types[5];
};

struct Levels {
  float step, offset, table[kTableLevels];
};

// Gives the weights in turn. Each has a buffer of codes, and then one for each array of factors that it has.
class WeightReader {
 public:
  WeightReader(const ffi::RemainingArgs& buffers, ffi::Span<const int32_t> forms, ffi::Span<const float> levels)
      : buffers_(buffers), forms_(forms), levels_(levels) {}

  // Null, or else what is wrong with the next weight.
  const char* read(int64_t rows, int64_t columns, Weight& weight) {
    Form form;
    Levels levels;
    if (!copy_record(forms_, form) || !copy_record(levels_, levels)) return "a weight is not described";
    ++weights_taken_;
    if (columns < 1 || form.group_size < 1 || columns % form.group_size || form.super_groups < 1 ||
        columns / form.group_size % form.super_groups ||
        (form.tile_rows != kShortTileRows && form.tile_rows != kTallTileRows)) {
      return "the groups or the tiles do not fit the shapes";
    }
    weight.columns = columns;
    weight.blocks = divide_up(columns, kBlockColumns);
    weight.group_size = form.group_size;
    weight.groups = columns / form.group_size;
    weight.super_groups = form.super_groups;
    weight.super_group_size = columns / form.super_groups;
    weight.tile_rows = form.tile_rows;
    weight.bits = form.bits;
    weight.reading = Reading(form.reading);
    read_levels(levels, weight);
    const int64_t tiles = divide_up(rows, weight.tile_rows);
    weight.codes = static_cast<const uint8_t*>(next_buffer(tiles * tile_bytes(weight)));
    if (!weight.codes && tiles) return "the codes do not fit the shapes of x and the product";
    if (!read_factors(form, tiles * weight.tile_rows, weight)) return "the scales or biases have the wrong size or type";
    return nullptr;
  }

 private:
  template <typename Number, typename Record>
  bool copy_record(ffi::Span<const Number> numbers, Record& record) const {
    constexpr size_t kCount = sizeof(Record) / sizeof(Number);
    if (numbers.size() < (weights_taken_ + 1) * kCount) return false;
    std::memcpy(&record, numbers.begin() + weights_taken_ * kCount, sizeof record);
    return true;
  }

  // Null unless it has this size.
  const void* next_buffer(int64_t bytes) {
    const auto buffer = buffers_.get<ffi::AnyBuffer>(buffers_taken_++);
    return buffer.has_value() && int64_t(buffer->size_bytes()) == bytes ? buffer->untyped_data() : nullptr;
  }

  bool read_factors(const Form& form, int64_t padded_rows, Weight& weight) {
    Factors* const slots[] = {&weight.scales, &weight.biases, &weight.super_scales, &weight.super_biases,
                              &weight.zeros};
    for (size_t i = 0; i < std::size(slots); ++i) {
      const FactorType type = FactorType(form.factor_types[i]);
      if (type == FactorType::kAbsent) continue;
      const bool is_super = slots[i] == &weight.super_scales || slots[i] == &weight.super_biases;
      const int64_t count = padded_rows * (is_super ? weight.super_groups : weight.groups);
      *slots[i] = {next_buffer(count * factor_bytes(type)), type};
      if (!slots[i]->values && count) return false;
    }
    // The kernels take the lower of two levels for bytes, and a single level for floats.
    const bool two_levels = weight.super_scales.type != FactorType::kAbsent;
    const auto fits = [&](const Factors& lower, const Factors& upper) {
      return (factor_bytes(lower.type) == 1) == two_levels && (factor_bytes(upper.type) > 1) == two_levels;
    };
    return weight.scales.type != FactorType::kAbsent && fits(weight.scales, weight.super_scales) &&
           (weight.biases.type == FactorType::kAbsent || fits(weight.biases, weight.super_biases));
  }

  static void read_levels(const Levels& levels, Weight& weight) {
    weight.step = levels.step;
    weight.offset = levels.offset;
    const bool is_whole = weight.reading == Reading::kByteTable || weight.reading == Reading::kShortTable;
    for (int code = 0; code < kTableLevels; ++code) {
      weight.table[code] = levels.table[code];
      const int whole = is_whole ? int(levels.table[code]) : 0;
      weight.table_bytes[0][code] = whole & 0xFF;
      weight.table_bytes[1][code] = whole >> 8;
    }
  }

  const ffi::RemainingArgs& buffers_;
  const ffi::Span<const int32_t> forms_;
  const ffi::Span<const float> levels_;
  size_t buffers_taken_ = 0, weights_taken_ = 0;
};

bool can_run(int64_t instruction_set, Arithmetic arithmetic) {
  return instruction_set >= 0 && instruction_set < jaxq_instruction_sets() &&
         (arithmetic != Arithmetic::kInt8Dots || jaxq_has_byte_dots(instruction_set)) &&
         (arithmetic != Arithmetic::kBfloat16 || jaxq_has_bfloat16());
}

ffi::Error refuse(const char* cause) { return ffi::Error::InvalidArgument(std::string("jaxq_matmul: ") + cause); }

}  // namespace
}  // namespace jaxq
