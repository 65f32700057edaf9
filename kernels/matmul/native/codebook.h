// From a codebook's indices and flips to a code for each weight: GGUF's IQ1, IQ2 and IQ3.
//
// Nothing here gathers. Gathers are no faster than plain loads on AMD's processors, and are several times slower
// on Intel's that have the microcode against Downfall.
#pragma once

#include "tile.h"

namespace jaxq {
namespace {

template <typename Vector>
JAXQ_INLINE void store(void* address, Vector value) {
  std::memcpy(address, &value, sizeof value);
}

// Numbers of 16 bits, one for each stream of a vector of rows: their low bytes, and their high ones.
struct BytePlanes {
  U32 low, high;
};

// Replaces `kCount` vectors of indices by their entries, with a load for each.
template <int kCount>
class LoadedEntries {
 public:
  explicit LoadedEntries(const uint8_t* entries) : entries_(entries) {}

  JAXQ_INLINE void put(int place, BytePlanes indices) { numbers_[place] = transposed(indices); }

  // A pass of its own, so that no wide load has to wait for its narrow stores.
  JAXQ_INLINE void look_up_all() {
    uint8_t* const numbers = reinterpret_cast<uint8_t*>(numbers_);
    const uint8_t* const entries = entries_;
#pragma GCC unroll 8
    for (size_t byte = 0; byte < sizeof numbers_; byte += 4) {
      // Loads limit this loop, so one takes two indices.
      const size_t two = load<uint32_t>(numbers + byte);
      uint32_t first = load<uint16_t>(entries + 2 * (two & 0xFFFF)), second = load<uint16_t>(entries + 2 * (two >> 16));
      asm("" : "+r"(first), "+r"(second));  // keeps the compiler from making gathers of it
      store(numbers + byte, uint16_t(first));
      store(numbers + byte + 2, uint16_t(second));
    }
  }

  JAXQ_INLINE BytePlanes get(int place) const { return transposed(numbers_[place]); }

 private:
  // From planes to the whole numbers of the even streams and of the odd ones, and back.
  static JAXQ_INLINE BytePlanes transposed(BytePlanes planes) {
    const U16 low = U16(planes.low), high = U16(planes.high);
    return {U32((low & 0xFF) | high << 8), U32(low >> 8 | (high & 0xFF00))};
  }

  const uint8_t* const entries_;
  BytePlanes numbers_[kCount];
};

#ifdef __AVX512BW__
// The same by VBMI's permutations, each of which picks from 128 bytes. Only some CPUs with AVX-512 have them.
template <int kCount, int kIndexBits>
class PermutedEntries {
 public:
  explicit PermutedEntries(const uint8_t* entries) {
    for (int index = 0; index < 1 << kIndexBits; ++index) {
      low_[index] = entries[2 * index], high_[index] = entries[2 * index + 1];
    }
  }

  JAXQ_INLINE void put(int place, BytePlanes indices) { numbers_[place] = indices; }

  JAXQ_INLINE void look_up_all() {
#pragma GCC unroll 1
    for (BytePlanes& own : numbers_) own = {pick<kIndexBits>(low_, own), pick<kIndexBits>(high_, own)};
  }

  JAXQ_INLINE BytePlanes get(int place) const { return numbers_[place]; }

 private:
  // By the lowest `kBits` bits of each index.
  template <int kBits>
  static JAXQ_INLINE U32 pick(const uint8_t* table, BytePlanes indices) {
    if constexpr (kBits == 7) {
      asm("vpermi2b %2, %1, %0" : "+v"(indices.low) : "v"(load<U32>(table)), "vm"(load<U32>(table + kVectorBytes)));
      return indices.low;
    } else {
      const __mmask64 is_later = kBits == 8 ? _mm512_movepi8_mask(Integers(indices.low))
                                            : _mm512_test_epi8_mask(Integers(indices.high), _mm512_set1_epi8(1 << kBits >> 9));
      const U32 earlier = pick<kBits - 1>(table, indices), later = pick<kBits - 1>(table + (1 << kBits) / 2, indices);
      return U32(_mm512_mask_blend_epi8(is_later, Integers(earlier), Integers(later)));
    }
  }

  alignas(kLineBytes) uint8_t low_[1 << kIndexBits], high_[1 << kIndexBits];
  BytePlanes numbers_[kCount];
};
#endif

// A vector has `kSize` weights. The fields and their bits are as in `weights/narrowing.py`.
template <int kSize, int kIndexBits, int kFlipBits>
class Codebook {
 public:
  // A code is a rank, with its flip as the top bit. Where the scales hold the flips, it is the weight's own.
  static constexpr int kWideBits = kFlipBits ? 4 : 2;

  static void widen(const Weight& weight, const uint8_t* scales, const uint8_t* lines, uint8_t* wide) {
    const uint8_t* const entries = static_cast<const uint8_t*>(weight.compact.entries);
#ifdef __AVX512BW__
    // The largest codebook takes so many permutations that loads are as fast.
    if constexpr (kIndexBits <= 10) {
      if (__builtin_cpu_supports("avx512vbmi")) {
        return widen_by<PermutedEntries<kPlaces, kIndexBits>>(entries, weight.blocks, scales, lines, wide);
      }
    }
#endif
    widen_by<LoadedEntries<kPlaces>>(entries, weight.blocks, scales, lines, wide);
  }

 private:
  // In a stream's eight columns.
  static constexpr int kVectors = kStreamColumns / kSize;
  static constexpr int kFieldLines = kVectors * kIndexBits + kFlipBits;
  static constexpr int kPlaces = kParts * kFieldBlocks * kVectors;

  static constexpr int place(int part, int block, int vector) { return (part * kFieldBlocks + block) * kVectors + vector; }

  template <typename Entries>
  static void widen_by(const uint8_t* table, int64_t blocks, const uint8_t* scales, const uint8_t* lines, uint8_t* wide) {
    Entries entries(table);
    for (; blocks > 0; blocks -= kFieldBlocks) {
      prefetch_lines(lines, kFieldLines);
#pragma GCC unroll 1
      for (int part = 0; part < kParts; ++part) put_indices(lines + part * kVectorBytes, part, entries);
      entries.look_up_all();
#pragma GCC unroll 1
      for (int part = 0; part < kParts; ++part) {
        write_codes(entries, part, lines + part * kVectorBytes, scales + part * kLanes, wide + part * kVectorBytes);
      }
      lines += kFieldLines * kLineBytes;
      scales += kFieldBlocks * kLineRows;
      wide += kFieldBlocks * kWideBits * kLineBytes;
    }
  }

  template <typename Entries>
  static JAXQ_INLINE void put_indices(const uint8_t* lines, int part, Entries& entries) {
    JAXQ_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
      const uint8_t* const field = lines + vector * kIndexBits * kLineBytes;
      JAXQ_UNROLL for (int block = 0; block < kFieldBlocks; ++block) {
        BytePlanes indices = {load<U32>(field + block * kLineBytes), U32{}};
        if constexpr (kIndexBits > 8) indices.high = unpack<kIndexBits - 8>(field + 8 * kLineBytes, block);
        entries.put(place(part, block, vector), indices);
      }
    }
  }

  // A byte for each stream, whose bits `j` and `4 + j` flip the two codes of line `j`.
  static JAXQ_INLINE U32 read_flips(const uint8_t* field, int block) {
    static constexpr uint8_t kParities[16] = {0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0};
    const U32 flips = unpack<kFlipBits>(field, block);
    if (kFlipBits == 1) return U32(U8{} - U8(flips));
    return kFlipBits == 7 ? flips | U32(look_up(kParities, (flips ^ flips >> 4) & 15 * kEachByte)) : flips;
  }

  template <typename Entries>
  static JAXQ_INLINE void write_codes(const Entries& entries, int part, const uint8_t* lines, const uint8_t* scales,
                                      uint8_t* wide) {
    JAXQ_UNROLL for (int block = 0; block < kFieldBlocks; ++block) {
      const BytePlanes first = entries.get(place(part, block, 0)), last = entries.get(place(part, block, kVectors - 1));
      const U32 ranks[] = {first.low, first.high, last.low, last.high};
      uint8_t* const codes = wide + block * kWideBits * kLineBytes;
      if constexpr (kFlipBits == 0) {
        const I32 own = load_int8(reinterpret_cast<const int8_t*>(scales) + block * kLineRows);
        JAXQ_UNROLL for (int line = 0; line < kWideBits; ++line) {
          const U32 mirrored = 0xAA * kEachByte - ranks[line];
          store(codes + line * kLineBytes, ranks[line] ^ ((ranks[line] ^ mirrored) & U32(own >> 31)));
        }
      } else {
        const U32 flips = read_flips(lines + kVectors * kIndexBits * kLineBytes, block);
        JAXQ_UNROLL for (int line = 0; line < kWideBits; ++line) {
          const U32 two = kVectors == 2 ? ranks[line] : ranks[line / 2] >> line % 2 * 2 & 0x33 * kEachByte;
          store(codes + line * kLineBytes, two | (flips << (3 - line) & 0x88 * kEachByte));
        }
      }
    }
  }
};

}  // namespace
}  // namespace jaxq
