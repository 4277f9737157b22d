// An MLP's activation, with the bias before it and the gate's product after it, in one pass:
//
//     result = step(x + bias) * gated
//
// Tiling. A task takes TOKENS tokens, with their channels along the lanes.

#pragma once

#include "vectors.h"

enum { TOKENS = 32 };

// As in graph/lowering/kernels/activations.py. The norms are for int8.h.
typedef enum { NOTHING, LAYER_NORM, RMS_NORM, GELU, GELU_BY_TANH, SILU, STEP_COUNT } Step;

INLINE floats sigmoid(floats x) {
    floats falling = exponential(-magnitude(x));
    return where(x < 0, falling, all(1)) / (1 + falling);
}

// The normal distribution function, by Abramowitz and Stegun's formula 7.1.26 for erf. It is within 1e-7.
INLINE floats normal_share(floats x) {
    floats t = 1 / (1 + 0.3275911f * 0.70710678f * magnitude(x));
    floats series =
        t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    floats tail = 0.5f * series * exponential(-0.5f * x * x);
    return where(x < 0, tail, 1 - tail);
}

INLINE floats activated(const Step step, floats x) {
    const float slope = 1.595769122f;  // 2 * sqrt(2 / pi), since (1 + tanh(u)) / 2 = sigmoid(2u)
    if (step == GELU) return x * normal_share(x);
    if (step == GELU_BY_TANH) return x * sigmoid(x * (slope + slope * 0.044715f * x * x));
    return step == SILU ? x * sigmoid(x) : x;
}

typedef struct {
    int64_t tokens, width, step;
    const float *x, *bias, *gated;
    float *result;
} Activation;

INLINE void activate_tokens(const Step step, const Activation work, int64_t first) {
    for (int64_t token = first; token < least_of(first + TOKENS, work.tokens); token++)
        for (int64_t i = 0; i < work.width; i += LANES) {
            const int64_t at = token * work.width + i, left = work.width - i;
            __builtin_prefetch(work.x + at + 1024);
            floats y = load(work.x + at, left, 0);
            y = activated(step, work.bias ? y + load(work.bias + i, left, 0) : y);
            store(work.result + at, left, work.gated ? y * load(work.gated + at, left, 0) : y);
        }
}

static void activate_task(void *shared, size_t number) {
    const Activation *work = shared;
    switch (work->step) {
        case GELU: activate_tokens(GELU, *work, number * TOKENS); break;
        case GELU_BY_TANH: activate_tokens(GELU_BY_TANH, *work, number * TOKENS); break;
        default: activate_tokens(SILU, *work, number * TOKENS);
    }
}

// Inputs: x [tokens, width], and [1]: the step. Optional ones: bias [width], and gated [tokens, width].
static const char *activate(Call *call) {
    const Tensor *x = call->inputs, *step = x + 1, *bias = x + 2, *gated = x + 3;
    if (!HAS_SHAPE(x, ANY, ANY) || !ABSENT_OR(bias, x->shape[1]) || !ABSENT_OR(gated, x->shape[0], x->shape[1]))
        return "x, its bias and the gated values do not fit together";
    if (!HAS_SHAPE(step, 1) || !all_within(step->data, 1, GELU, SILU)) return "there is no such activation";
    Activation work = {x->shape[0], x->shape[1], *(const int64_t *)step->data, x->data, bias->data, gated->data};
    work.result = OUTPUT(call, 0, work.tokens, work.width);
    if (call->failed) return OUT_OF_MEMORY;
    call->in_parallel(call, activate_task, parts_of(work.tokens, TOKENS), &work);
    return NULL;
}
