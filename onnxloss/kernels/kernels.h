// What a kernel is: a function from tensors to tensors that knows nothing of ONNX Runtime. onnx_runtime.c connects
// them.
//
// A kernel checks every shape and index that it relies on. It cuts its work into tasks by the shapes alone, and no two
// tasks write to one place, so its results are the same at any thread count.

#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MOST_AXES = 4, ABSENT = -1, ANY = -1 };

typedef struct {
    int rank;  // ABSENT for an input that is left out
    int64_t shape[MOST_AXES];
    const void *data;
} Tensor;

typedef struct Call Call;
struct Call {
    const Tensor *inputs;  // at least as many as the kernel lists
    size_t input_count;
    bool failed;  // set when an output could not be made
    void *(*output)(Call *call, size_t index, int rank, const int64_t *shape);
    void (*in_parallel)(Call *call, void (*task)(void *work, size_t number), size_t count, void *work);
};

typedef struct {
    const char *name;
    // A letter for each: f is float32, l int64, i int32, and b uint8. A last input of F is any number of float32.
    const char *inputs, *outputs;
    const char *(*run)(Call *call);  // returns an error, or NULL
} Kernel;

enum { KERNEL_COUNT = 10 };

// kernels.c is compiled once for each instruction set.
extern const Kernel kernels_avx512[KERNEL_COUNT], kernels_avx2[KERNEL_COUNT], kernels_neon[KERNEL_COUNT];

// NULL if this build lacks that instruction set. The caller must know that the processor has it.
const Kernel *kernels_named(const char *instruction_set);

#define OUT_OF_MEMORY "out of memory"
#define SIZES(...) \
    (int)(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)), (const int64_t[]) { __VA_ARGS__ }
#define HAS_SHAPE(tensor, ...) has_shape(tensor, SIZES(__VA_ARGS__))
#define ABSENT_OR(tensor, ...) ((tensor)->rank == ABSENT || HAS_SHAPE(tensor, __VA_ARGS__))
#define OUTPUT(call, index, ...) (call)->output(call, index, SIZES(__VA_ARGS__))

static inline bool has_shape(const Tensor *tensor, int rank, const int64_t *shape) {
    if (tensor->rank != rank) return false;
    for (int axis = 0; axis < rank; axis++)
        if (shape[axis] != ANY && tensor->shape[axis] != shape[axis]) return false;
    return true;
}

// Whether `count` numbers all lie from `least` to `most`.
static inline bool all_within(const int64_t *numbers, int64_t count, int64_t least, int64_t most) {
    for (int64_t i = 0; i < count; i++)
        if (numbers[i] < least || numbers[i] > most) return false;
    return true;
}

static inline int64_t least_of(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t most_of(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t parts_of(int64_t count, int64_t size) { return (count + size - 1) / size; }
