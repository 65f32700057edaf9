// Vectors of the widest size that this compilation may use, and what their operators cannot say.
//
// Here and in the kernels everything has internal linkage, and the standard library's templates are left
// alone: the linker could otherwise give AVX-512 code to a caller that runs on any CPU.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __AVX2__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define JAXQ_INLINE inline __attribute__((always_inline))
#define JAXQ_UNROLL _Pragma("GCC unroll 32")

namespace jaxq {
namespace {

#if defined(__AVX512BW__)
constexpr int kVectorBytes = 64;
#define JAXQ_X86(name) _mm512_##name
using Integers = __m512i;
using HalfIntegers = __m256i;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#define JAXQ_X86(name) _mm256_##name
using Integers = __m256i;
using HalfIntegers = __m128i;
#else
constexpr int kVectorBytes = 16;
#endif

constexpr int kLanes = kVectorBytes / 4;

using F32 = float __attribute__((vector_size(kVectorBytes)));
using I32 = int32_t __attribute__((vector_size(kVectorBytes)));
using U32 = uint32_t __attribute__((vector_size(kVectorBytes)));
using I16 = int16_t __attribute__((vector_size(kVectorBytes)));
using U8 = uint8_t __attribute__((vector_size(kVectorBytes)));
using U16 = uint16_t __attribute__((vector_size(kVectorBytes)));

template <typename T>
JAXQ_INLINE T load(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <typename T>
JAXQ_INLINE constexpr T smaller(T a, T b) {
  return a < b ? a : b;
}

template <typename T>
JAXQ_INLINE constexpr T larger(T a, T b) {
  return a > b ? a : b;
}

// Subtracting zero, unlike adding it, changes no float and so costs nothing.
JAXQ_INLINE F32 splat(float value) { return value - F32{}; }
JAXQ_INLINE U32 splat(uint32_t value) { return value - U32{}; }
JAXQ_INLINE F32 to_float(I32 values) { return __builtin_convertvector(values, F32); }

#ifdef JAXQ_X86

JAXQ_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return JAXQ_X86(fmadd_ps)(a, b, c); }

// Unsigned times signed bytes, with neighbours summed. The sums must fit.
JAXQ_INLINE I16 dot_bytes(U32 a, U32 b) { return I16(JAXQ_X86(maddubs_epi16)(Integers(a), Integers(b))); }

// Products, with neighbours summed.
JAXQ_INLINE I32 dot_shorts(I16 a, I16 b) { return I32(JAXQ_X86(madd_epi16)(Integers(a), Integers(b))); }

// Each byte of `indices` picks one of the table's 16.
JAXQ_INLINE U8 look_up(const uint8_t* table, U32 indices) {
#ifdef __AVX512BW__
  const Integers tables = _mm512_broadcast_i32x4(load<__m128i>(table));
#else
  const Integers tables = _mm256_broadcastsi128_si256(load<__m128i>(table));
#endif
  return U8(JAXQ_X86(shuffle_epi8)(tables, Integers(indices)));
}

// Each lane of `indices` picks one of the table's 16.
JAXQ_INLINE F32 look_up(const float* table, U32 indices) {
#ifdef __AVX512BW__
  return _mm512_permutexvar_ps(Integers(indices), load<F32>(table));
#else
  const F32 low = _mm256_permutevar8x32_ps(load<F32>(table), Integers(indices));
  const F32 high = _mm256_permutevar8x32_ps(load<F32>(table + kLanes), Integers(indices));
  return _mm256_blendv_ps(low, high, F32(indices << 28));
#endif
}

JAXQ_INLINE F32 minimum(F32 a, F32 b) { return JAXQ_X86(min_ps)(a, b); }

// Rounded up.
JAXQ_INLINE U8 average(U8 a, U8 b) { return U8(JAXQ_X86(avg_epu8)(Integers(a), Integers(b))); }

// Has a running sum computed here. GCC would otherwise hold on to all its terms, and run out of registers.
template <typename Vector>
JAXQ_INLINE void settle(Vector& sum) {
  asm("" : "+v"(sum));
}

// Has a value loaded once, here. GCC would otherwise load it again for each use.
template <typename Vector>
JAXQ_INLINE void hold_in_register(Vector& value) {
  asm volatile("" : "+v"(value)::"memory");
}

// Fills every four lanes with the one of them at `kIndex`.
template <int kIndex>
JAXQ_INLINE F32 spread(F32 values) {
  return JAXQ_X86(permute_ps)(values, kIndex * 0x55);
}

JAXQ_INLINE F32 load_float16(const uint16_t* values) {
  return JAXQ_X86(cvtph_ps)(load<HalfIntegers>(values));
}

// The lanes' low and high 16 bits, in the order that `widen_float16` takes them in.
JAXQ_INLINE U16 separate_shorts(U32 values) {
#ifdef __AVX512BW__
  constexpr U16 kEvenThenOdd = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30,
                                1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
  return U16(_mm512_permutexvar_epi16(Integers(kEvenThenOdd), Integers(values)));
#else
  constexpr U8 kEvenThenOdd = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15,
                               0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
  return U16(_mm256_permute4x64_epi64(_mm256_shuffle_epi8(Integers(values), Integers(kEvenThenOdd)), 0xD8));
#endif
}

// What were the lanes' low (0) or high (1) 16 bits, as float16.
template <int kHalf>
JAXQ_INLINE F32 widen_float16(U16 separated) {
#ifdef __AVX512BW__
  const Integers both = Integers(separated);
  return _mm512_cvtph_ps(kHalf ? _mm512_extracti64x4_epi64(both, 1) : _mm512_castsi512_si256(both));
#else
  const Integers both = Integers(separated);
  return _mm256_cvtph_ps(kHalf ? _mm256_extracti128_si256(both, 1) : _mm256_castsi256_si128(both));
#endif
}

JAXQ_INLINE U32 load_uint16(const uint16_t* values) {
  return U32(JAXQ_X86(cvtepu16_epi32)(load<HalfIntegers>(values)));
}

JAXQ_INLINE I32 load_int8(const int8_t* values) {
  __m128i bytes{};
  std::memcpy(&bytes, values, kLanes);
  return I32(JAXQ_X86(cvtepi8_epi32)(bytes));
}

#elif defined(__aarch64__)

JAXQ_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }

// The products fit in 16 bits, so the unsigned bytes may be widened and then read as signed.
JAXQ_INLINE I16 dot_bytes(U32 a, U32 b) {
  const uint8x16_t left = uint8x16_t(a);
  const int8x16_t right = int8x16_t(b);
  const I16 low = I16(vmovl_u8(vget_low_u8(left))) * I16(vmovl_s8(vget_low_s8(right)));
  return vpaddq_s16(low, I16(vmovl_high_u8(left)) * I16(vmovl_high_s8(right)));
}

JAXQ_INLINE I32 dot_shorts(I16 a, I16 b) {
  return vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}

JAXQ_INLINE U8 look_up(const uint8_t* table, U32 indices) { return vqtbl1q_u8(vld1q_u8(table), uint8x16_t(indices)); }

JAXQ_INLINE F32 look_up(const float* table, U32 indices) {
  const uint8_t* const bytes = reinterpret_cast<const uint8_t*>(table);
  const uint8x16x4_t all = {vld1q_u8(bytes), vld1q_u8(bytes + 16), vld1q_u8(bytes + 32), vld1q_u8(bytes + 48)};
  return F32(vqtbl4q_u8(all, uint8x16_t(indices * 0x04040404 + 0x03020100)));
}

JAXQ_INLINE F32 minimum(F32 a, F32 b) { return vminq_f32(a, b); }

JAXQ_INLINE U8 average(U8 a, U8 b) { return vrhaddq_u8(a, b); }

template <typename Vector>
JAXQ_INLINE void settle(Vector& sum) {
  asm("" : "+w"(sum));
}

template <typename Vector>
JAXQ_INLINE void hold_in_register(Vector&) {}

template <int kIndex>
JAXQ_INLINE F32 spread(F32 values) {
  return vdupq_laneq_f32(values, kIndex);
}

// Conversions from float16 keep its subnormals, even where the thread flushes those of float32.
JAXQ_INLINE F32 load_float16(const uint16_t* values) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(values))); }

JAXQ_INLINE U16 separate_shorts(U32 values) { return U16(values); }

template <int kHalf>
JAXQ_INLINE F32 widen_float16(U16 separated) {
  const uint32x4_t lanes = uint32x4_t(separated);
  return vcvt_f32_f16(vreinterpret_f16_u16(kHalf ? vshrn_n_u32(lanes, 16) : vmovn_u32(lanes)));
}

JAXQ_INLINE U32 load_uint16(const uint16_t* values) { return vmovl_u16(vld1_u16(values)); }

JAXQ_INLINE I32 load_int8(const int8_t* values) {
  return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(values)))));
}

#else

JAXQ_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return a * b + c; }

JAXQ_INLINE I16 dot_bytes(U32 a, U32 b) {
  return I16(U16(a) & 0xFF) * (I16(U16(b) << 8) >> 8) + I16(U16(a) >> 8) * (I16(b) >> 8);
}

JAXQ_INLINE I32 dot_shorts(I16 a, I16 b) {
  return (I32(U32(a) << 16) >> 16) * (I32(U32(b) << 16) >> 16) + (I32(a) >> 16) * (I32(b) >> 16);
}

#ifdef __x86_64__
// The shuffle is SSSE3's, which any CPU that runs jaxlib has.
JAXQ_INLINE U8 look_up(const uint8_t* table, U32 indices) {
  U8 entries = load<U8>(table);
  asm("pshufb %1, %0" : "+x"(entries) : "x"(indices));
  return entries;
}
#else
__attribute__((noinline, unused)) U8 look_up(const uint8_t* table, U32 indices) {
  U8 entries = U8(indices);
  for (int i = 0; i < kVectorBytes; ++i) entries[i] = table[entries[i]];
  return entries;
}
#endif

JAXQ_INLINE F32 look_up(const float* table, U32 indices) {
  return F32{table[indices[0]], table[indices[1]], table[indices[2]], table[indices[3]]};
}

JAXQ_INLINE F32 minimum(F32 a, F32 b) { return a < b ? a : b; }

JAXQ_INLINE U8 average(U8 a, U8 b) { return (a | b) - ((a ^ b) >> 1); }

template <typename Vector>
JAXQ_INLINE void settle(Vector&) {}

template <typename Vector>
JAXQ_INLINE void hold_in_register(Vector&) {}

template <int kIndex>
JAXQ_INLINE F32 spread(F32 values) {
  return splat(values[kIndex]);
}

JAXQ_INLINE U32 load_uint16(const uint16_t* values) {
  return U32{values[0], values[1], values[2], values[3]};
}
JAXQ_INLINE I32 load_int8(const int8_t* values) { return I32{values[0], values[1], values[2], values[3]}; }

// XLA's threads flush subnormal floats to zero, so none may arise on the way.
JAXQ_INLINE F32 load_float16(const uint16_t* values) {
  const U32 halves = load_uint16(values), magnitude = halves & 0x7FFF;
  const U32 is_subnormal = U32(magnitude < 0x0400), is_special = U32(magnitude >= 0x7C00);
  const U32 subnormal = U32(to_float(I32(magnitude)) * 0x1p-24f);
  const U32 normal = ((magnitude << 13) + ((127 - 15) << 23)) | (is_special & 0x7F800000);
  return F32((halves & 0x8000) << 16 | (subnormal & is_subnormal) | (normal & ~is_subnormal));
}

JAXQ_INLINE U16 separate_shorts(U32 values) { return U16(values); }

// Infinities and NaNs are read as numbers.
template <int kHalf>
JAXQ_INLINE F32 widen_float16(U16 separated) {
  const U32 top = U32(separated) << (kHalf ? 0 : 16);
  const F32 if_normal = F32((top >> 3 & 0x0FFFE000) + ((127 - 15) << 23));
  // With an exponent of zero the implied one is absent, and the rest counts double. Only then is this less.
  const F32 if_subnormal = if_normal + (if_normal - 0x1p-14f);
  return F32(U32(minimum(if_normal, if_subnormal)) | (top & 0x80000000));
}

#endif

// Only some compilations have the two functions below. For x86 they are written in assembly, so that the
// compiler uses their instructions nowhere else: some CPUs with AVX2 or AVX-512 lack them.
constexpr bool kIsAvx512 = kVectorBytes == 64;
#ifdef JAXQ_NEON_DOTPROD
constexpr bool kIsNeonDotprod = true;
#else
constexpr bool kIsNeonDotprod = false;
#endif
#ifdef JAXQ_AVX2_VNNI
constexpr bool kHasDots = kVectorBytes >= 32;
#else
constexpr bool kHasDots = kIsAvx512 || kIsNeonDotprod;
#endif

// Adds to each lane the dot product of its two bfloat16 numbers with two others.
JAXQ_INLINE void add_bfloat16_dots(F32& sums, U32 pairs, const uint32_t& two) {
#ifdef __AVX512BW__
  asm("vdpbf16ps %2%{1to16%}, %1, %0" : "+v"(sums) : "v"(pairs), "m"(two));
#endif
}

// Adds to each lane the dot product of its four bytes with four signed ones. Its own are signed only on ARM.
constexpr bool kDotsAreSigned = kIsNeonDotprod;
JAXQ_INLINE void add_dots(I32& sums, U32 bytes, const uint32_t& four) {
#if defined(__AVX512BW__)
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(bytes), "v"(splat(four)));
#elif defined(__AVX2__) && defined(JAXQ_AVX2_VNNI)
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(bytes), "x"(splat(four)));
#elif defined(JAXQ_NEON_DOTPROD)
  sums = vdotq_lane_s32(sums, int8x16_t(bytes), vcreate_s8(four), 0);
#endif
}

// The low and the high 16 bits of each lane, widened.
JAXQ_INLINE I32 low_shorts(I16 values) { return dot_shorts(values, I16(splat(1u))); }
JAXQ_INLINE I32 high_shorts(I16 values) { return I32(values) >> 16; }

}  // namespace
}  // namespace jaxq
