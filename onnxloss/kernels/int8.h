// What comes before and after an int8 product, each in one pass. graph/precision/int8/products.py has the method.
//
// Round, for each token:
//
//     balanced = step(x) * gated * factor + shift,    where the step is a norm, an activation, or nothing
//     exact    = balanced[spiky], and then a 1
//     rotated  = balanced @ H,    for the block Hadamard matrix H
//     scale    = max(|rotated|) / 127
//     values   = round(rotated / scale) + 128
//
// Unround, from the integer sums of the product:
//
//     result = sums * scale * column_scales + offsets + exact @ exact_weights
//
// Tiling. A task takes TOKENS tokens. Round holds one token at a time in the first cache, and multiplies by H with
// butterflies. Unround takes four tokens at a time, so that each vector of exact weights is loaded once for all four.

#include "activations.h"

enum { TOGETHER = 4, LARGEST_BLOCK = 32 };

typedef struct {
    int64_t tokens, width, step, block, spiky_count;
    float epsilon;
    const float *x, *gated, *factor, *shift;
    const int64_t *spiky;
    uint8_t *values;
    float *scales, *exact;
    bool lacks_memory;
} Rounding;

INLINE void balance(const Step step, const Rounding *work, int64_t token, floats *row) {
    const int64_t width = work->width;
    const float *x = work->x + token * width, *factor = work->factor, *shift = work->shift;
    const float *gated = work->gated ? work->gated + token * width : NULL;
    float mean = 0, inverse_size = 1;
    if (step == LAYER_NORM) {
        floats sum = all(0);
        for (int64_t i = 0; i < width; i += LANES) sum += load(x + i, width - i, 0);
        mean = sum_of_lanes(sum) / width;
    }
    if (step == LAYER_NORM || step == RMS_NORM) {
        floats squares = all(0);
        for (int64_t i = 0; i < width; i += LANES) {
            floats centred = load(x + i, width - i, mean) - mean;
            squares += centred * centred;
        }
        inverse_size = 1 / sqrtf(sum_of_lanes(squares) / width + work->epsilon);
    }
    for (int64_t i = 0; i < width; i += LANES) {
        __builtin_prefetch(x + i + width);
        floats y = load(x + i, width - i, 0);
        if (step == LAYER_NORM || step == RMS_NORM) y = (y - mean) * inverse_size;
        y = activated(step, y);
        if (gated) y *= load(gated + i, width - i, 0);
        y *= load(factor + i, width - i, 0);  // so the lanes past the end are 0
        row[i / LANES] = shift ? y + load(shift + i, width - i, 0) : y;
    }
}

#define SIGN(lane, distance) ((lane) & (distance) ? -1.f : 1.f)
#define BUTTERFLY(x, distance) \
    if (distance < LANES && distance < block) x = x * (floats){EACH_LANE(SIGN, distance)} + SWAPPED(x, distance);

// In place, and without H's factor of 1 / sqrt(block). Returns the largest magnitude, or NaN if there is one.
INLINE float rotate(const int64_t block, floats *row, int64_t vectors) {
    const int together = block > LANES ? (int)block / LANES : 1;
    floats largest = all(0), not_a_number = all(0);
    for (floats *own = row; own < row + vectors; own += together) {
        floats x[LARGEST_BLOCK / LANES];
        UNROLLED (v, together) {
            x[v] = own[v];
            BUTTERFLY(x[v], 1) BUTTERFLY(x[v], 2) BUTTERFLY(x[v], 4) BUTTERFLY(x[v], 8)
        }
        UNROLLED (level, __builtin_ctz(together))
            UNROLLED (v, together) {
                const int distance = 1 << level;
                if (v & distance) continue;
                floats first = x[v], second = x[v + distance];
                x[v] = first + second;
                x[v + distance] = first - second;
            }
        floats of_block = all(0);
        UNROLLED (v, together) of_block = larger(of_block, magnitude(own[v] = x[v]));
        largest = larger(largest, of_block);
        not_a_number += x[0] * 0;  // every number of a block has a part in its first
    }
    return largest_lane(largest) + sum_of_lanes(not_a_number);
}

static void round_token(const Rounding *work, int64_t token, floats *row) {
    const int64_t width = work->width, vectors = parts_of(width, LANES);
    switch (work->step) {
        case LAYER_NORM: balance(LAYER_NORM, work, token, row); break;
        case RMS_NORM: balance(RMS_NORM, work, token, row); break;
        case GELU: balance(GELU, work, token, row); break;
        case GELU_BY_TANH: balance(GELU_BY_TANH, work, token, row); break;
        case SILU: balance(SILU, work, token, row); break;
        default: balance(NOTHING, work, token, row);
    }
    float *exact = work->exact + token * (work->spiky_count + 1);
    for (int64_t i = 0; i < work->spiky_count; i++) exact[i] = row[work->spiky[i] / LANES][work->spiky[i] % LANES];
    exact[work->spiky_count] = 1;

    float largest =
        work->block == LARGEST_BLOCK ? rotate(LARGEST_BLOCK, row, vectors) : rotate(work->block, row, vectors);
    float of_hadamard = 1 / sqrtf((float)work->block), scale = largest * of_hadamard / 127;
    work->scales[token] = scale = scale < 1e-20f ? 1e-20f : scale;
    float factor = of_hadamard / scale;
    uint8_t *values = work->values + token * width;
    for (int64_t i = 0; i < width; i += LANES)
        store_lowest_bytes(values + i, width - i, (ints)(row[i / LANES] * factor + (ROUNDER + 128)));
}

static void round_task(void *shared, size_t number) {
    Rounding *work = shared;
    void *block;
    floats *row = allocate(parts_of(work->width, LANES), &block);
    if (!row) {
        work->lacks_memory = true;
        return;
    }
    for (int64_t token = number * TOKENS; token < least_of((number + 1) * TOKENS, work->tokens); token++)
        round_token(work, token, row);
    free(block);
}

// Inputs: x [tokens, width], factor [width], [2]: the step and the block, and [1]: the norm's epsilon.
// Optional ones: gated [tokens, width], shift [width], and spiky [any].
// Outputs: values [tokens, width], scale [tokens], and exact [tokens, spiky + 1].
static const char *round_activation(Call *call) {
    const Tensor *x = call->inputs, *factor = x + 1, *settings = x + 2, *epsilon = x + 3;
    const Tensor *gated = x + 4, *shift = x + 5, *spiky = x + 6;
    if (!HAS_SHAPE(x, ANY, ANY) || !HAS_SHAPE(settings, 2) || !HAS_SHAPE(epsilon, 1))
        return "x or its settings have another shape";
    Rounding work = {
        .tokens = x->shape[0],
        .width = x->shape[1],
        .x = x->data,
        .epsilon = *(const float *)epsilon->data,
        .step = ((const int64_t *)settings->data)[0],
        .block = ((const int64_t *)settings->data)[1],
        .gated = gated->data,
        .factor = factor->data,
        .shift = shift->data,
        .spiky = spiky->data,
    };
    if (!HAS_SHAPE(factor, work.width) || !ABSENT_OR(shift, work.width) || !ABSENT_OR(gated, work.tokens, work.width))
        return "the factor, the shift or the gated values do not fit x";
    if (work.step < 0 || work.step >= STEP_COUNT) return "there is no such step";
    if (work.block < 1 || LARGEST_BLOCK % work.block || work.width % work.block || !work.width)
        return "the block does not fit the width";
    work.spiky_count = spiky->rank == 1 ? spiky->shape[0] : 0;
    if (!ABSENT_OR(spiky, ANY) || !all_within(work.spiky, work.spiky_count, 0, work.width - 1))
        return "a spiky channel is out of range";
    work.values = OUTPUT(call, 0, work.tokens, work.width);
    work.scales = OUTPUT(call, 1, work.tokens);
    work.exact = OUTPUT(call, 2, work.tokens, work.spiky_count + 1);
    if (call->failed) return OUT_OF_MEMORY;
    call->in_parallel(call, round_task, parts_of(work.tokens, TOKENS), &work);
    return work.lacks_memory ? OUT_OF_MEMORY : NULL;
}

typedef struct {
    int64_t tokens, columns, exact_count;
    const int32_t *sums;
    const float *scales, *column_scales, *offsets, *exact, *exact_weights;
    float *result;
} Unrounding;

INLINE void unround_tokens(const int count, const Unrounding work, int64_t first) {
    for (int64_t i = 0; i < work.columns; i += LANES) {
        const int64_t left = work.columns - i;
        floats result[TOGETHER], column_scales = load(work.column_scales + i, left, 0);
        floats offsets = work.offsets ? load(work.offsets + i, left, 0) : all(0);
        UNROLLED (t, count) {
            ints sums = (ints)load(work.sums + (first + t) * work.columns + i, left, 0);
            result[t] = __builtin_convertvector(sums, floats) * work.scales[first + t] * column_scales + offsets;
        }
        for (int64_t e = 0; e < work.exact_count; e++) {
            floats weights = load(work.exact_weights + e * work.columns + i, left, 0);
            UNROLLED (t, count) result[t] += work.exact[(first + t) * work.exact_count + e] * weights;
        }
        UNROLLED (t, count) store(work.result + (first + t) * work.columns + i, left, result[t]);
    }
}

static void unround_task(void *shared, size_t number) {
    const Unrounding *work = shared;
    int64_t token = number * TOKENS, stop = least_of(token + TOKENS, work->tokens);
    for (; token + TOGETHER <= stop; token += TOGETHER) unround_tokens(TOGETHER, *work, token);
    for (; token < stop; token++) unround_tokens(1, *work, token);
}

// Inputs: sums [tokens, columns], scale [tokens], and column_scales [columns].
// Optional ones: offsets [columns], and exact [tokens, any] with exact_weights [any, columns].
static const char *unround_product(Call *call) {
    const Tensor *sums = call->inputs, *scales = sums + 1, *column_scales = sums + 2;
    const Tensor *offsets = sums + 3, *exact = sums + 4, *exact_weights = sums + 5;
    if (!HAS_SHAPE(sums, ANY, ANY)) return "the sums are no matrix";
    Unrounding work = {
        .tokens = sums->shape[0],
        .columns = sums->shape[1],
        .exact_count = exact->rank == 2 ? exact->shape[1] : 0,
        .sums = sums->data,
        .scales = scales->data,
        .column_scales = column_scales->data,
        .offsets = offsets->data,
        .exact = exact->data,
        .exact_weights = exact_weights->data,
    };
    if (!HAS_SHAPE(scales, work.tokens) || !HAS_SHAPE(column_scales, work.columns) || !ABSENT_OR(offsets, work.columns))
        return "the scales or the offsets do not fit the sums";
    bool has_exact = exact->rank != ABSENT || exact_weights->rank != ABSENT;
    if (has_exact && !(HAS_SHAPE(exact, work.tokens, ANY) && HAS_SHAPE(exact_weights, work.exact_count, work.columns)))
        return "the exact factors do not fit the sums";
    work.result = OUTPUT(call, 0, work.tokens, work.columns);
    if (call->failed) return OUT_OF_MEMORY;
    call->in_parallel(call, unround_task, parts_of(work.tokens, TOKENS), &work);
    return NULL;
}
