// Attention in one pass, with no mask and no matrix of scores in memory. For each head,
//
//     result = softmax(softcap(scale * queries @ keys.T) + biases) @ values
//
// over the keys that a query can see. graph/attention.py defines soft caps and sinks, and runtime/batch.py the trees.
//
// Tiling. Queries lie along the lanes, and a *strip* is WIDE vectors of them. The heads that share a key head take
// neighbouring lanes. Keys and values are read where they lie, one number at a time into all lanes, so they need no
// packing, and the softmax needs no work across lanes. A task takes STRIPS strips through the keys, STEP keys at a
// time, and skips those that a strip cannot see. For each query it keeps
//
//     largest: the largest score so far
//     total = sum(exp(score - largest))
//     sums = sum(exp(score - largest) * value)
//
// and scales the last two down whenever the first rises. The result is sums / total.

#include "vectors.h"

enum { STRIP = WIDE * LANES, STRIPS = 128 / STRIP, STEP = 48, MOST_BIASES = 2 };

typedef struct {
    const float *data;
    int64_t row_stride, head_stride, query_stride;  // 0 along an axis that is broadcast
} Bias;

typedef struct {
    int64_t rows, width, key_count, heads, kv_heads, head_size, value_size, capacity, window, chunk;
    float scale, softcap;
    const float *queries, *keys, *values, *past_keys, *past_values, *sinks;
    const int64_t *ends, *depths, *past_places;  // without `ends`, every query sees every key
    Bias biases[MOST_BIASES];
    int bias_count;
    float *result;
    bool lacks_memory;
} Attention;

// The keys and values of one row and key head: the batch's own, or its past.
typedef struct {
    const float *keys, *values;
    int64_t key_stride, value_stride, count;
    // A key is seen by the columns from its start up to its end. Without `starts`, each starts at its own index.
    // Without the other two, each is seen by all.
    const int64_t *starts, *ends, *depths;
} Keys;

// Bounds over some queries: on their columns, and on the earliest depth that each can see.
typedef struct {
    int64_t first, last, least_earliest, most_earliest;
} Reach;

typedef struct {
    floats largest[WIDE], total[WIDE];
    ints column[WIDE], earliest[WIDE];
    floats *queries, *sums;  // [head_size][WIDE] and [value_size][WIDE]
    const float *bias_rows[MOST_BIASES][STRIP];
    int64_t place[STRIP];  // of each lane's query and result, among all [rows, width, heads]
    int lanes;             // in use. The others repeat the last.
    Reach reach;
} Strip;

// out[r] = out[r] * keep + the sum over i of a[r, i] * b[i], where each row of `out` and of `b` is WIDE vectors.
INLINE void multiply_rows(const int rows, const int vectors, floats *out, const floats *keep, const float *a,
                          int64_t row_stride, int64_t inner_stride, const floats *b, int64_t inner) {
    floats sums[ROWS][WIDE];
    UNROLLED (r, rows)
        UNROLLED (v, vectors) sums[r][v] = all(0);
    for (int64_t i = 0; i < inner; i++, a += inner_stride, b += WIDE) {
        UNROLLED (r, rows) {
            floats factor = all(a[r * row_stride]);
            UNROLLED (v, vectors) sums[r][v] += factor * b[v];
        }
    }
    UNROLLED (r, rows)
        UNROLLED (v, vectors) out[r * WIDE + v] = keep ? out[r * WIDE + v] * keep[v] + sums[r][v] : sums[r][v];
}

INLINE void multiply(int64_t rows, const int vectors, floats *out, const floats *keep, const float *a,
                     int64_t row_stride, int64_t inner_stride, const floats *b, int64_t inner) {
#define TAKE(count) \
    for (; rows >= count; rows -= count, out += count * WIDE, a += count * row_stride) \
        multiply_rows(count, vectors, out, keep, a, row_stride, inner_stride, b, inner);
    TAKE(ROWS) TAKE(4) TAKE(2) TAKE(1)
#undef TAKE
}

// out[i][lane] += factor * rows[lane][start + i], for `count` values of i.
static void add_transposed(floats *out, const float *const *rows, int lanes, int64_t start, int64_t count,
                           float factor) {
    for (int v = 0; v * LANES < lanes; v++)
        for (int64_t i = 0; i < count; i += LANES) {
            floats square[LANES];
            UNROLLED (lane, LANES) square[lane] = load(rows[v * LANES + lane] + start + i, count - i, 0);
            transpose(square);
            UNROLLED (j, LANES)
                if (i + j < count) out[(i + j) * WIDE + v] += factor * square[j];
        }
}

// Near 0 it is a series, since 1 - exp(-2x) has few digits left there.
INLINE floats hyperbolic_tangent(floats x) {
    floats size = magnitude(x), falling = exponential(-2 * size), s = x * x;
    floats series = x + x * s * (-1.f / 3 + s * (2.f / 15 + s * (-17.f / 315 + s * (62.f / 2835))));
    return where(size < 0.25f, series, with_sign_of(x, (1 - falling) / (1 + falling)));
}

INLINE int64_t depth_of(const Keys *keys, int64_t key) { return keys->depths ? keys->depths[key] : key; }

INLINE int64_t start_of(const Keys *keys, int64_t key) { return keys->starts ? keys->starts[key] : key; }

INLINE bool may_be_seen(const Keys *keys, int64_t key, const Reach *by) {
    return depth_of(keys, key) >= by->least_earliest &&
           (!keys->ends || (start_of(keys, key) <= by->last && keys->ends[key] > by->first));
}

INLINE bool is_seen_by_all(const Keys *keys, int64_t key, const Reach *by) {
    return depth_of(keys, key) >= by->most_earliest &&
           (!keys->ends || (start_of(keys, key) <= by->first && keys->ends[key] > by->last));
}

// Drop from both ends of a range the keys that nobody sees. Returns whether some are left.
INLINE bool trim(const Keys *keys, const Reach *by, int64_t *start, int64_t *stop) {
    while (*start < *stop && !may_be_seen(keys, *start, by)) ++*start;
    while (*start < *stop && !may_be_seen(keys, *stop - 1, by)) --*stop;
    return *start < *stop;
}

INLINE void attend(const int vectors, const Attention *work, Strip *strip, const Keys *keys, int64_t start,
                   int64_t count) {
    floats scores[STEP * WIDE], largest[WIDE], keep[WIDE], total[WIDE];
    multiply(count, vectors, scores, NULL, keys->keys + start * keys->key_stride, keys->key_stride, 1, strip->queries,
             work->head_size);
    if (work->softcap != 0)
        for (int64_t k = 0; k < count; k++)
            UNROLLED (v, vectors)
                scores[k * WIDE + v] = work->softcap * hyperbolic_tangent(scores[k * WIDE + v] * (1 / work->softcap));
    for (int b = 0; b < work->bias_count; b++)
        add_transposed(scores, strip->bias_rows[b], strip->lanes, start, count, 1);

    UNROLLED (v, vectors) largest[v] = strip->largest[v];
    for (int64_t k = 0; k < count; k++) {
        floats *own = scores + k * WIDE;
        int32_t key = (int32_t)(start + k);
        if (!is_seen_by_all(keys, key, &strip->reach))
            UNROLLED (v, vectors) {
                ints sees = strip->earliest[v] <= (int32_t)depth_of(keys, key);
                if (keys->ends)
                    sees &= (strip->column[v] >= (int32_t)start_of(keys, key)) &
                            (strip->column[v] < (int32_t)keys->ends[key]);
                own[v] = where(sees, own[v], all(-INFINITY));
            }
        UNROLLED (v, vectors) largest[v] = larger(largest[v], own[v]);
    }

    UNROLLED (v, vectors) total[v] = all(0);
    for (int64_t k = 0; k < count; k++) {
        // The softmax reads no memory, so this is the time to fetch these values, and the next step's keys.
        int64_t next = least_of(start + k + STEP, keys->count - 1);
        for (int64_t i = 0; i < work->value_size; i += 16)
            __builtin_prefetch(keys->values + (start + k) * keys->value_stride + i, 0, 2);
        for (int64_t i = 0; i < work->head_size; i += 16)
            __builtin_prefetch(keys->keys + next * keys->key_stride + i, 0, 2);
        UNROLLED (v, vectors) total[v] += scores[k * WIDE + v] = exponential(scores[k * WIDE + v] - largest[v]);
    }
    UNROLLED (v, vectors) {
        keep[v] = exponential(strip->largest[v] - largest[v]);
        strip->total[v] = strip->total[v] * keep[v] + total[v];
        strip->largest[v] = largest[v];
    }
    multiply(work->value_size, vectors, strip->sums, keep, keys->values + start * keys->value_stride, 1,
             keys->value_stride, scores, count);
}

static void attend_to_all(const Attention *work, Strip *strips, int strip_count, const Reach *reach, const Keys *keys) {
    int64_t count = keys->ends && !keys->starts ? least_of(keys->count, reach->last + 1) : keys->count;
    for (int64_t step = 0; step < count; step += STEP) {
        int64_t step_start = step, step_stop = least_of(step + STEP, count);
        if (!trim(keys, reach, &step_start, &step_stop)) continue;
        for (Strip *strip = strips; strip < strips + strip_count; strip++) {
            int64_t start = step_start, stop = step_stop;
            if (!trim(keys, &strip->reach, &start, &stop)) continue;
            if (strip->lanes <= LANES) attend(1, work, strip, keys, start, stop - start);
            else if (WIDE > 2 && strip->lanes <= 2 * LANES) attend(2, work, strip, keys, start, stop - start);
            else attend(WIDE, work, strip, keys, start, stop - start);
        }
    }
}

static const Reach NO_REACH = {INT64_MAX, -1, INT64_MAX, -1};

static void widen(Reach *reach, int64_t column, int64_t earliest) {
    *reach = (Reach){least_of(reach->first, column), most_of(reach->last, column),
                     least_of(reach->least_earliest, earliest), most_of(reach->most_earliest, earliest)};
}

// `first` counts the queries of one key head, as [width, heads that share it]. `room` is for its queries and sums.
static void begin_strip(const Attention *work, Strip *strip, int64_t row, int64_t kv_head, int64_t first, floats *room,
                        Reach *of_task) {
    int64_t group = work->heads / work->kv_heads, column = first / group, in_group = first % group;
    const float *query_rows[STRIP];
    strip->lanes = (int)least_of(STRIP, work->width * group - first);
    strip->reach = NO_REACH;
    for (int lane = 0; lane < STRIP; lane++) {
        int64_t head = kv_head * group + in_group, earliest = 0;
        if (work->window) earliest = most_of(earliest, work->depths[row * work->width + column] - work->window + 1);
        if (work->chunk)
            earliest = most_of(earliest, work->depths[row * work->width + column] / work->chunk * work->chunk);
        widen(&strip->reach, column, earliest);
        widen(of_task, column, earliest);
        strip->column[lane / LANES][lane % LANES] = (int32_t)column;
        strip->earliest[lane / LANES][lane % LANES] = (int32_t)earliest;
        // A sink is a first score, which has no value.
        strip->largest[lane / LANES][lane % LANES] =
            !work->sinks || work->sinks[head] < -FLT_MAX ? -FLT_MAX : work->sinks[head];
        strip->total[lane / LANES][lane % LANES] = work->sinks ? 1 : 0;
        strip->place[lane] = (row * work->width + column) * work->heads + head;
        query_rows[lane] = work->queries + strip->place[lane] * work->head_size;
        for (int b = 0; b < work->bias_count; b++) {
            const Bias *bias = &work->biases[b];
            strip->bias_rows[b][lane] =
                bias->data + row * bias->row_stride + head * bias->head_stride + column * bias->query_stride;
        }
        if (lane + 1 < strip->lanes && ++in_group == group) {
            in_group = 0;
            column++;
        }
    }
    strip->queries = room;
    strip->sums = room + work->head_size * WIDE;
    memset(room, 0, (work->head_size + work->value_size) * WIDE * sizeof(floats));
    add_transposed(strip->queries, query_rows, strip->lanes, 0, work->head_size, work->scale);
}

// A query that sees no key gets zeros.
static void end_strip(const Attention *work, const Strip *strip) {
    for (int v = 0; v * LANES < strip->lanes; v++) {
        floats inverse = where(strip->total[v] == 0, all(0), 1 / strip->total[v]);
        for (int64_t i = 0; i < work->value_size; i += LANES) {
            floats square[LANES];
            UNROLLED (j, LANES)
                square[j] = i + j < work->value_size ? strip->sums[(i + j) * WIDE + v] * inverse : all(0);
            transpose(square);
            UNROLLED (lane, LANES)
                if (v * LANES + lane < strip->lanes)
                    store(work->result + strip->place[v * LANES + lane] * work->value_size + i, work->value_size - i,
                          square[lane]);
        }
    }
}

static int64_t tasks_of_a_head(const Attention *work) {
    return parts_of(work->width * (work->heads / work->kv_heads), STRIPS * STRIP);
}

static void attention_task(void *shared, size_t number) {
    Attention *work = shared;
    int64_t tasks = tasks_of_a_head(work), row_and_head = number / tasks;
    int64_t row = row_and_head / work->kv_heads, kv_head = row_and_head % work->kv_heads;
    int64_t first = (tasks - 1 - number % tasks) * STRIPS * STRIP;  // the last queries see most, so they go first
    int strip_count = (int)least_of(STRIPS, parts_of(work->width * (work->heads / work->kv_heads) - first, STRIP));

    void *block;
    int64_t room_of_strip = (work->head_size + work->value_size) * WIDE;
    floats *room = allocate(strip_count * room_of_strip, &block);
    if (!room) {
        work->lacks_memory = true;
        return;
    }
    Strip strips[STRIPS];
    Reach reach = NO_REACH;
    for (int s = 0; s < strip_count; s++)
        begin_strip(work, &strips[s], row, kv_head, first + s * STRIP, room + s * room_of_strip, &reach);

    if (work->capacity) {
        int64_t start = row_and_head * work->capacity, all_slots = work->rows * work->capacity;
        const int64_t *starts = work->past_places + row * work->capacity;
        Keys past = {work->past_keys + start * work->head_size,
                     work->past_values + start * work->value_size,
                     work->head_size,
                     work->value_size,
                     work->capacity,
                     starts,
                     starts + all_slots,
                     starts + 2 * all_slots};
        attend_to_all(work, strips, strip_count, &reach, &past);
    }
    int64_t start = row * work->key_count * work->kv_heads + kv_head;
    Keys own = {work->keys + start * work->head_size,
                work->values + start * work->value_size,
                work->kv_heads * work->head_size,
                work->kv_heads * work->value_size,
                work->key_count,
                NULL,
                work->ends ? work->ends + row * work->width : NULL,
                work->ends ? work->depths + row * work->width : NULL};
    attend_to_all(work, strips, strip_count, &reach, &own);

    for (int s = 0; s < strip_count; s++) end_strip(work, &strips[s]);
    free(block);
}

// The inputs that both kernels begin with:
//     queries [rows, width, heads, head_size], keys [rows, keys, kv_heads, head_size],
//     values [rows, keys, kv_heads, value_size], and [2]: the scale, and the soft cap or 0
static const char *read_attention(const Tensor *inputs, Attention *work) {
    const Tensor *queries = &inputs[0], *keys = &inputs[1], *values = &inputs[2], *settings = &inputs[3];
    if (!HAS_SHAPE(queries, ANY, ANY, ANY, ANY) || !HAS_SHAPE(keys, queries->shape[0], ANY, ANY, queries->shape[3]) ||
        !HAS_SHAPE(values, keys->shape[0], keys->shape[1], keys->shape[2], ANY) || !HAS_SHAPE(settings, 2))
        return "the queries, keys, values and settings do not fit together";
    *work = (Attention){
        .rows = queries->shape[0],
        .width = queries->shape[1],
        .heads = queries->shape[2],
        .head_size = queries->shape[3],
        .key_count = keys->shape[1],
        .kv_heads = keys->shape[2],
        .value_size = values->shape[3],
        .scale = ((const float *)settings->data)[0],
        .softcap = ((const float *)settings->data)[1],
        .queries = queries->data,
        .keys = keys->data,
        .values = values->data,
    };
    if (!work->kv_heads || work->heads % work->kv_heads) return "the heads are no multiple of the key heads";
    if (!work->head_size || !work->value_size || !work->key_count) return "there are no keys, or they are empty";
    return most_of(work->width, work->key_count) > INT32_MAX ? "a row is too long" : NULL;
}

// The result is [rows, width, heads, value_size].
static const char *run_attention(Call *call, Attention *work) {
    work->result = OUTPUT(call, 0, work->rows, work->width, work->heads, work->value_size);
    if (call->failed) return OUT_OF_MEMORY;
    call->in_parallel(call, attention_task, work->rows * work->kv_heads * tasks_of_a_head(work), work);
    return work->lacks_memory ? OUT_OF_MEMORY : NULL;
}

// Further inputs: subtree_ends and depths [rows, width], and [2]: the window and the chunk, or 0 for none.
// Optional ones: sinks [heads], and the past of graph/lowering/past_attention.py: its keys, values and places.
static const char *tree_attention(Call *call) {
    Attention work;
    const char *error = read_attention(call->inputs, &work);
    if (error) return error;
    const Tensor *ends = &call->inputs[4], *depths = ends + 1, *span = ends + 2, *sinks = ends + 3;
    const Tensor *past_keys = ends + 4, *past_values = ends + 5, *past_places = ends + 6;
    if (work.key_count != work.width || !HAS_SHAPE(ends, work.rows, work.width) ||
        !HAS_SHAPE(depths, work.rows, work.width))
        return "the trees do not have the shape of the batch";
    if (!all_within(ends->data, work.rows * work.width, 0, work.width) ||
        !all_within(depths->data, work.rows * work.width, 0, INT32_MAX))
        return "a subtree's end or a depth is out of range";
    if (!HAS_SHAPE(span, 2) || !all_within(span->data, 2, 0, INT64_MAX)) return "the span is not a window and a chunk";
    if (!ABSENT_OR(sinks, work.heads)) return "there is not one sink for each head";
    if (past_keys->rank != ABSENT || past_values->rank != ABSENT || past_places->rank != ABSENT) {
        if (!HAS_SHAPE(past_keys, work.rows, work.kv_heads, ANY, work.head_size) ||
            !HAS_SHAPE(past_places, 3, work.rows, past_keys->shape[2]) ||
            !HAS_SHAPE(past_values, work.rows, work.kv_heads, past_keys->shape[2], work.value_size))
            return "the past does not fit the batch";
        work.capacity = past_keys->shape[2];
        if (work.capacity > INT32_MAX || !all_within(past_places->data, 3 * work.rows * work.capacity, 0, INT32_MAX))
            return "a place in the past is out of range";
    }
    work.ends = ends->data;
    work.depths = depths->data;
    work.window = ((const int64_t *)span->data)[0];
    work.chunk = ((const int64_t *)span->data)[1];
    work.sinks = sinks->data;
    work.past_keys = past_keys->data;
    work.past_values = past_values->data;
    work.past_places = past_places->data;
    return run_attention(call, &work);
}

// Every query sees every key. Optional inputs: two biases [rows or 1, heads or 1, width or 1, keys].
static const char *biased_attention(Call *call) {
    Attention work;
    const char *error = read_attention(call->inputs, &work);
    if (error) return error;
    for (const Tensor *bias = &call->inputs[4]; bias < &call->inputs[4 + MOST_BIASES]; bias++) {
        if (bias->rank == ABSENT) continue;
        if (!HAS_SHAPE(bias, ANY, ANY, ANY, work.key_count)) return "a bias does not have a number for each key";
        int64_t whole[] = {work.rows, work.heads, work.width}, strides[3], stride = work.key_count;
        for (int axis = 2; axis >= 0; axis--) {
            if (bias->shape[axis] != 1 && bias->shape[axis] != whole[axis]) return "a bias does not fit the scores";
            strides[axis] = bias->shape[axis] == 1 ? 0 : stride;
            stride *= bias->shape[axis];
        }
        work.biases[work.bias_count++] = (Bias){bias->data, strides[0], strides[1], strides[2]};
    }
    return run_attention(call, &work);
}
