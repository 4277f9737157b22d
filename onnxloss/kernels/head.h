// The head's reductions of logits. A *tile* is [positions, ids], and a position's logits are its row of every tile.
//
//     Summarise    of one tile: the largest logit m, and -log(sum(exp(logit - m))); see graph/tiled_softmax.py
//     Moments      the sums of exp(z), exp(z) * z and exp(z) * z * z, for z = (logit - m) * inverse_temperature
//     Ranks        for each target, 1 + the number of logits above its own
//     Top          the k largest logits and their ids, best first, and of equals the lower id first
//     Pick         for each target, the logits of some ids
//
// Tiling. A task takes POSITIONS rows, one at a time, with the ids along the lanes. No tiles are joined or copied.

#include "vectors.h"

enum { POSITIONS = 16 };

typedef struct {
    const Tensor *tiles;
    size_t tile_count;
    int64_t positions, vocabulary;
    int64_t count, each;           // the rows of the results, and the numbers in each
    const int64_t *indices, *ids;  // each target's position, and the ids to pick
    const float *references;       // each position's largest logit, or each target's own
    float inverse_temperature, *floats_out;
    int64_t *ids_out;
} Reduction;

// The inputs from `first` on.
static const char *read_tiles(const Call *call, size_t first, Reduction *work) {
    *work = (Reduction){.tiles = call->inputs + first, .tile_count = call->input_count - first};
    for (const Tensor *tile = work->tiles; tile < work->tiles + work->tile_count; tile++) {
        if (!HAS_SHAPE(work->tiles, ANY, ANY) || !HAS_SHAPE(tile, work->tiles->shape[0], ANY) || !tile->shape[1])
            return "the tiles are not matrices with the same rows";
        work->vocabulary += tile->shape[1];
    }
    work->count = work->positions = work->tiles->shape[0];
    return NULL;
}

static const char *read_targets(const Tensor *indices, Reduction *work) {
    if (!HAS_SHAPE(indices, ANY) || !all_within(indices->data, indices->shape[0], 0, work->positions - 1))
        return "a target's position is out of range";
    work->indices = indices->data;
    work->count = indices->shape[0];
    return NULL;
}

typedef struct {
    const Reduction *work;
    void (*reduce)(const Reduction *work, int64_t row);
} Rows;

static void rows_task(void *shared, size_t number) {
    const Rows *rows = shared;
    for (int64_t row = number * POSITIONS; row < least_of((number + 1) * POSITIONS, rows->work->count); row++)
        rows->reduce(rows->work, row);
}

static const char *for_each_row(Call *call, const Reduction *work, void (*reduce)(const Reduction *, int64_t)) {
    if (call->failed) return OUT_OF_MEMORY;
    call->in_parallel(call, rows_task, parts_of(work->count, POSITIONS), &(Rows){work, reduce});
    return NULL;
}

INLINE const float *row_of(const Tensor *tile, int64_t position) {
    return (const float *)tile->data + position * tile->shape[1];
}

static void summarise_row(const Reduction *work, int64_t position) {
    const float *logits = row_of(work->tiles, position);
    const int64_t width = work->vocabulary;
    floats by_lane[WIDE], sum = all(0);
    UNROLLED (v, WIDE) by_lane[v] = all(-INFINITY);
    int64_t i = 0;
    for (; i + WIDE * LANES <= width; i += WIDE * LANES)
        UNROLLED (v, WIDE) by_lane[v] = larger(by_lane[v], load(logits + i + v * LANES, LANES, 0));
    for (; i < width; i += LANES) by_lane[0] = larger(by_lane[0], load(logits + i, width - i, -INFINITY));
    UNROLLED (v, WIDE) by_lane[0] = larger(by_lane[0], by_lane[v]);
    float largest = largest_lane(by_lane[0]), finite_largest = largest < -FLT_MAX ? 0 : largest;
    for (i = 0; i < width; i += LANES) {
        __builtin_prefetch(logits + i + width);
        sum += exponential(load(logits + i, width - i, -INFINITY) - finite_largest);
    }
    float total = sum_of_lanes(sum);
    work->floats_out[2 * position] = isnan(total) ? total : largest;
    work->floats_out[2 * position + 1] = -logf(total);
}

// From a tile to [positions, 2].
static const char *summarise(Call *call) {
    Reduction work;
    const char *error = read_tiles(call, 0, &work);
    if (error) return error;
    work.floats_out = OUTPUT(call, 0, work.positions, 2);
    return for_each_row(call, &work, summarise_row);
}

static void moments_row(const Reduction *work, int64_t position) {
    double totals[3] = {0};
    for (const Tensor *tile = work->tiles; tile < work->tiles + work->tile_count; tile++) {
        const float *logits = row_of(tile, position);
        floats sums[3] = {all(0), all(0), all(0)};
        for (int64_t i = 0; i < tile->shape[1]; i += LANES) {
            floats z = (load(logits + i, tile->shape[1] - i, -INFINITY) - work->references[position]) *
                       work->inverse_temperature;
            z = larger(all(-200), z);  // or a logit of -inf would give 0 * -inf
            floats weight = exponential(z), weighted = weight * z;
            sums[0] += weight;
            sums[1] += weighted;
            sums[2] += weighted * z;
        }
        for (int power = 0; power < 3; power++) totals[power] += sum_of_lanes(sums[power]);
    }
    for (int power = 0; power < 3; power++) work->floats_out[3 * position + power] = (float)totals[power];
}

// From the largest logits [positions, 1], the inverse temperature [1] and the tiles, to [positions, 3].
static const char *moments(Call *call) {
    Reduction work;
    const char *error = read_tiles(call, 2, &work);
    if (error) return error;
    if (!HAS_SHAPE(&call->inputs[0], work.positions, 1) || !HAS_SHAPE(&call->inputs[1], 1))
        return "the largest logits or the temperature have another shape";
    work.references = call->inputs[0].data;
    work.inverse_temperature = *(const float *)call->inputs[1].data;
    work.floats_out = OUTPUT(call, 0, work.positions, 3);
    return for_each_row(call, &work, moments_row);
}

static void rank_row(const Reduction *work, int64_t target) {
    ints above = {0};
    for (const Tensor *tile = work->tiles; tile < work->tiles + work->tile_count; tile++) {
        const float *logits = row_of(tile, work->indices[target]);
        for (int64_t i = 0; i < tile->shape[1]; i += LANES)
            above -= load(logits + i, tile->shape[1] - i, -INFINITY) > work->references[target];
    }
    work->ids_out[target] = 1;
    for (int lane = 0; lane < LANES; lane++) work->ids_out[target] += above[lane];
}

// From each target's position [targets] and logit [targets, 1], and the tiles, to [targets].
static const char *ranks(Call *call) {
    Reduction work;
    const char *error;
    if ((error = read_tiles(call, 2, &work)) || (error = read_targets(&call->inputs[0], &work))) return error;
    if (!HAS_SHAPE(&call->inputs[1], work.count, 1)) return "there is not one logit for each target";
    work.references = call->inputs[1].data;
    work.ids_out = OUTPUT(call, 0, work.count);
    return for_each_row(call, &work, rank_row);
}

// The heap has the worst of its `size` entries first. Put one in at `hole`, and let it sink to its place.
static void sink(float *logits, int64_t *ids, int64_t size, int64_t hole, float logit, int64_t id) {
#define IS_WORSE(a, a_id, b, b_id) (((a) < (b)) | (((a) == (b)) & ((a_id) > (b_id))))
    for (int64_t child; (child = 2 * hole + 1) < size; hole = child) {
        if (child + 1 < size) child += IS_WORSE(logits[child + 1], ids[child + 1], logits[child], ids[child]);
        if (!IS_WORSE(logits[child], ids[child], logit, id)) break;
        logits[hole] = logits[child];
        ids[hole] = ids[child];
    }
#undef IS_WORSE
    logits[hole] = logit;
    ids[hole] = id;
}

// The heap is in the outputs themselves. Once it is full, most vectors hold nothing that could enter it.
static void top_row(const Reduction *work, int64_t position) {
    const int64_t k = work->each;
    float *best = work->floats_out + position * k;
    int64_t *ids = work->ids_out + position * k, first_id = 0, empty = k;
    for (const Tensor *tile = work->tiles; tile < work->tiles + work->tile_count; first_id += tile->shape[1], tile++) {
        const float *logits = row_of(tile, position);
        const int64_t width = tile->shape[1];
        for (int64_t i = 0; i < width; i += LANES) {
            if (!empty && !any_above(load(logits + i, width - i, -INFINITY), all(best[0]))) continue;
            for (int64_t j = i; j < least_of(i + LANES, width); j++)
                if (empty || logits[j] > best[0]) sink(best, ids, k, empty ? --empty : 0, logits[j], first_id + j);
        }
    }
    for (int64_t last = k - 1; last > 0; last--) {
        float worst = best[0];
        int64_t worst_id = ids[0];
        sink(best, ids, last, 0, best[last], ids[last]);
        best[last] = worst;
        ids[last] = worst_id;
    }
}

// From k [1] and the tiles, to logits and ids, both [positions, k].
static const char *top(Call *call) {
    Reduction work;
    const char *error = read_tiles(call, 1, &work);
    if (error) return error;
    if (!HAS_SHAPE(call->inputs, 1) || !all_within(call->inputs->data, 1, 1, work.vocabulary))
        return "k is out of range";
    work.each = *(const int64_t *)call->inputs->data;
    work.floats_out = OUTPUT(call, 0, work.positions, work.each);
    work.ids_out = OUTPUT(call, 1, work.positions, work.each);
    return for_each_row(call, &work, top_row);
}

static void pick_row(const Reduction *work, int64_t target) {
    for (int64_t i = target * work->each; i < (target + 1) * work->each; i++) {
        const Tensor *tile = work->tiles;
        int64_t column = work->ids[i];
        for (; column >= tile->shape[1]; tile++) column -= tile->shape[1];
        work->floats_out[i] = row_of(tile, work->indices[target])[column];
    }
}

// From each target's position [targets] and ids [targets, each], and the tiles, to [targets, each].
static const char *pick(Call *call) {
    Reduction work;
    const char *error;
    if ((error = read_tiles(call, 2, &work)) || (error = read_targets(&call->inputs[0], &work))) return error;
    const Tensor *ids = &call->inputs[1];
    if (!HAS_SHAPE(ids, work.count, ANY) || !all_within(ids->data, work.count * ids->shape[1], 0, work.vocabulary - 1))
        return "an id is out of range";
    work.ids = ids->data;
    work.each = ids->shape[1];
    work.floats_out = OUTPUT(call, 0, work.count, work.each);
    return for_each_row(call, &work, pick_row);
}
