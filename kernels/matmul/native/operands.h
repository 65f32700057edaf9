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
  if (weight.compact.tile_lines) return weight.compact.tile_lines * kLineBytes;
  return weight.tile_rows * weight.blocks * kBlockColumns * weight.bits / 8;
}

// What `cpu.py` says of each weight. The types are those of the five arrays of factors. A compact weight's
// is followed by a `CompactForm`, and by its codebook's entries.
struct Form {
  int32_t bits, reading, group_size, super_groups, tile_rows, factor_types[5], is_compact;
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
    if (!take_record(forms_, form) || !take_record(levels_, levels)) return "a weight is not described";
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
    weight.compact = {};
    if (form.is_compact && !read_compact(form, weight)) return "the compact form does not fit the weight";
    const int64_t tiles = divide_up(rows, weight.tile_rows);
    weight.codes = static_cast<const uint8_t*>(next_buffer(tiles * tile_bytes(weight)));
    if (!weight.codes && tiles) return "the codes do not fit the shapes of x and the product";
    if (!read_factors(form, tiles * weight.tile_rows, weight)) return "the scales or biases have the wrong size or type";
    return nullptr;
  }

 private:
  // Takes bytes from the front of `numbers`. Null if there are too few.
  template <typename Number>
  static const void* take(ffi::Span<const Number>& numbers, size_t bytes) {
    const size_t count = bytes / sizeof(Number);
    if (numbers.size() < count) return nullptr;
    const Number* const first = numbers.begin();
    numbers = {first + count, numbers.size() - count};
    return first;
  }

  template <typename Number, typename Record>
  static bool take_record(ffi::Span<const Number>& numbers, Record& record) {
    const void* const bytes = take(numbers, sizeof record);
    if (bytes) std::memcpy(&record, bytes, sizeof record);
    return bytes;
  }

  bool read_compact(const Form& plain, Weight& weight) {
    Compact& compact = weight.compact;
    const CompactForm& form = compact.form;
    if (!take_record(forms_, compact.form) || weight.tile_rows != kShortTileRows) return false;
    const bool two_levels = FactorType(plain.factor_types[2]) != FactorType::kAbsent;
    if (weight.columns % (two_levels ? kFieldBlocks * kBlockColumns : kBlockColumns)) return false;
    if (two_levels && weight.group_size > kBlockColumns) return false;
    const int64_t lines = weight.blocks * weight.bits;
    compact.tile_lines = form.is_ternary ? lines - lines / kTernaryLines : lines;
    if (!form.vector_size) return true;
    if (!two_levels || form.vector_size < 0 || form.index_bits < 8 || form.index_bits > 16) return false;
    const int field_lines = kStreamColumns / form.vector_size * form.index_bits + form.flip_bits;
    compact.tile_lines = weight.blocks / kFieldBlocks * field_lines;
    compact.entries = take(forms_, sizeof(uint16_t) << form.index_bits);
    return compact.entries;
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
      const int in_a_byte = form.is_compact && factor_bytes(type) == 1 ? 2 : 1;
      const bool is_super = slots[i] == &weight.super_scales || slots[i] == &weight.super_biases;
      const int64_t count = padded_rows * (is_super ? weight.super_groups : weight.groups);
      *slots[i] = {next_buffer(count * factor_bytes(type) / in_a_byte), type};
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
  ffi::Span<const int32_t> forms_;
  ffi::Span<const float> levels_;
  size_t buffers_taken_ = 0;
};

bool can_run(int64_t instruction_set, Arithmetic arithmetic) {
  return instruction_set >= 0 && instruction_set < jaxq_instruction_sets() &&
         (arithmetic != Arithmetic::kInt8Dots || jaxq_has_byte_dots(instruction_set)) &&
         (arithmetic != Arithmetic::kBfloat16 || jaxq_has_bfloat16());
}

ffi::Error refuse(const char* cause) { return ffi::Error::InvalidArgument(std::string("jaxq_matmul: ") + cause); }

}  // namespace
}  // namespace jaxq
