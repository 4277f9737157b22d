// Vectors of the instruction set that is being compiled for. All that differs between instruction sets is here.

#pragma once

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

// A product keeps ROWS x WIDE vectors of sums in registers. EACH_LANE lists f(lane, x) for every lane.
#define ROWS 6
#define FOUR_LANES(f, x, first) f(first, x), f(first + 1, x), f(first + 2, x), f(first + 3, x)
#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#define WIDE 4
#define EACH_LANE(f, x) FOUR_LANES(f, x, 0), FOUR_LANES(f, x, 4), FOUR_LANES(f, x, 8), FOUR_LANES(f, x, 12)
#define LARGER _mm512_max_ps
#define ANY_ABOVE(a, b) _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ)
#define LOWEST_BYTES(x) _mm512_cvtepi32_epi8((__m512i)(x))
#elif defined(__AVX2__)
#include <immintrin.h>
#define LANES 8
#define WIDE 2
#define EACH_LANE(f, x) FOUR_LANES(f, x, 0), FOUR_LANES(f, x, 4)
#define LARGER _mm256_max_ps
#define ANY_ABOVE(a, b) _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GT_OQ))
#define LOWEST_BYTES(x) \
    _mm256_permutevar8x32_epi32(_mm256_shuffle_epi8((__m256i)(x), _mm256_set1_epi32(0x0c080400)), \
                                _mm256_set1_epi64x(4LL << 32))
#elif defined(__aarch64__)
#include <arm_neon.h>
#define LANES 4
#define WIDE 4
#define EACH_LANE(f, x) FOUR_LANES(f, x, 0)
#define LARGER vmaxq_f32
#define ANY_ABOVE(a, b) vmaxvq_u32(vcgtq_f32(a, b))
#define LOWEST_BYTES(x) vqtbl1q_u8((uint8x16_t)(x), (uint8x16_t)vdupq_n_u32(0x0c080400))
#else
#error "The kernels need AVX2, AVX-512 or NEON."
#endif

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));  // a comparison gives -1 where it holds, and else 0

// The lanes of a are numbered first, then those of b.
#if defined(__clang__)
#define SHUFFLE(a, b, f, x) __builtin_shufflevector(a, b, EACH_LANE(f, x))
#else
#define SHUFFLE(a, b, f, x) __builtin_shuffle(a, b, (ints){EACH_LANE(f, x)})
#endif

// With a constant for an argument, such a function's loops are unrolled, and its arrays are registers.
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)

INLINE floats all(float x) { return x - (floats){0}; }
INLINE floats larger(floats a, floats b) { return LARGER(a, b); }  // a NaN in b stays
INLINE bool any_above(floats a, floats b) { return ANY_ABOVE(a, b); }
INLINE floats where(ints holds, floats a, floats b) { return (floats)((holds & (ints)a) | (~holds & (ints)b)); }
INLINE floats magnitude(floats x) { return (floats)((ints)x & INT32_MAX); }
INLINE floats with_sign_of(floats x, floats positive) { return (floats)((ints)positive | ((ints)x & INT32_MIN)); }

// The next LANES numbers. If only `left` are there, the other lanes get `filling`.
INLINE floats load(const void *from, int64_t left, float filling) {
    floats x;
    if (__builtin_expect(left >= LANES, 1)) {
        memcpy(&x, from, sizeof x);
        return x;
    }
    floats partly = all(filling);
    memcpy(&partly, from, left * sizeof(float));
    return partly;
}

INLINE void store(float *to, int64_t left, floats x) {
    if (__builtin_expect(left >= LANES, 1)) {
        memcpy(to, &x, sizeof x);
        return;
    }
    floats partly = x;
    memcpy(to, &partly, left * sizeof(float));
}

INLINE void store_lowest_bytes(uint8_t *to, int64_t left, ints x) {
    __auto_type in_front = LOWEST_BYTES(x);
    if (__builtin_expect(left >= LANES, 1)) memcpy(to, &in_front, LANES);
    else
        for (int lane = 0; lane < left; lane++) to[lane] = (uint8_t)x[lane];
}

#define PARTNER(lane, distance) (((lane) ^ (distance)) % LANES)
#define SWAPPED(x, distance) SHUFFLE(x, x, PARTNER, distance)

INLINE float sum_of_lanes(floats x) {
    if (LANES > 8) x += SWAPPED(x, 8);
    if (LANES > 4) x += SWAPPED(x, 4);
    x += SWAPPED(x, 2);
    return x[0] + x[1];
}

INLINE float largest_lane(floats x) {
    if (LANES > 8) x = larger(x, SWAPPED(x, 8));
    if (LANES > 4) x = larger(x, SWAPPED(x, 4));
    x = larger(x, SWAPPED(x, 2));
    return larger(x, SWAPPED(x, 1))[0];
}

#define ZIPPED(lane, first) ((first) + (lane) / 2 + (lane) % 2 * LANES)

INLINE void transpose(floats square[LANES]) {
    UNROLLED (round, __builtin_ctz(LANES)) {
        floats zipped[LANES];
        UNROLLED (i, LANES / 2) {
            zipped[2 * i] = SHUFFLE(square[i], square[i + LANES / 2], ZIPPED, 0);
            zipped[2 * i + 1] = SHUFFLE(square[i], square[i + LANES / 2], ZIPPED, LANES / 2);
        }
        UNROLLED (i, LANES) square[i] = zipped[i];
    }
}

// To add this to a small number rounds it to a whole one, which then stands in the lowest bits.
#define ROUNDER 0x1.8p23f

// exp(x) for x <= 0, as 2^n * 2^f with a whole n and |f| <= 1/2. It is 0 below about -88, and NaN stays NaN.
INLINE floats exponential(floats x) {
    floats power = larger(all(-127), x * 1.442695041f);
    floats rounded = power + (ROUNDER + 127);  // 127 is the bias of a float's exponent
    floats f = power - (rounded - (ROUNDER + 127));
    typedef uint32_t bits __attribute__((vector_size(sizeof(floats))));
    floats sum = 1.537070482e-4f * f + 1.339984829e-3f;  // a least-squares fit, within 3e-9
    sum = (((sum * f + 9.618373251e-3f) * f + 5.550329035e-2f) * f + 2.402264846e-1f) * f + 6.931472056e-1f;
    return (sum * f + 1) * (floats)((bits)rounded << 23);
}

// Room for some vectors. Give `*block` to free.
static inline floats *allocate(int64_t count, void **block) {
    *block = malloc((count + 1) * sizeof(floats));
    return *block ? (floats *)((char *)*block + (-(uintptr_t)*block % sizeof(floats))) : NULL;
}
