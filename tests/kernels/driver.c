// Runs kernels without ONNX Runtime, so that they can be tested under a sanitizer or an emulator.
//
// It reads calls from standard input, and answers each on standard output. Every number is an int64, and a *block* is
// its size in bytes and then those.
//     a call:     the kernel's name in 32 bytes, the number of inputs, and for each its rank, shape and block of data
//     an answer:  a block with the error; if that is empty, three for each output: its type's letter, shape and data

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

enum { MOST_INPUTS = 64, MOST_OUTPUTS = 3 };

static const Kernel *kernel;
static Tensor outputs[MOST_OUTPUTS];
static int64_t output_bytes[MOST_OUTPUTS];

static void take(void *to, size_t size) {
    if (fread(to, 1, size, stdin) != size) exit(0);
}

static int64_t take_number(void) {
    int64_t number;
    take(&number, sizeof number);
    return number;
}

static void give(const void *from, int64_t size) {
    fwrite(&size, sizeof size, 1, stdout);
    fwrite(from, 1, size, stdout);
}

// Exactly as large as it must be, and full of NaN, so that a place which is never written shows.
static void *make_output(Call *call, size_t index, int rank, const int64_t *shape) {
    int64_t size = kernel->outputs[index] == 'l' ? 8 : kernel->outputs[index] == 'b' ? 1 : 4;
    outputs[index].rank = rank;
    for (int axis = 0; axis < rank; axis++) size *= outputs[index].shape[axis] = shape[axis];
    output_bytes[index] = size;
    outputs[index].data = memset(malloc(size), 0xff, size);
    return (void *)outputs[index].data;
}

static void last_to_first(Call *call, void (*task)(void *, size_t), size_t count, void *work) {
    while (count--) task(work, count);
}

static void answer(const Kernel *kernels) {
    char name[32];
    take(name, sizeof name);
    for (kernel = kernels; strcmp(kernel->name, name);) kernel++;
    Tensor inputs[MOST_INPUTS];
    size_t count = take_number();
    for (size_t index = 0; index < MOST_INPUTS; index++) {
        inputs[index] = (Tensor){.rank = index < count ? take_number() : ABSENT};
        if (inputs[index].rank == ABSENT) continue;
        take(inputs[index].shape, inputs[index].rank * sizeof(int64_t));
        int64_t size = take_number();
        take((void *)(inputs[index].data = malloc(size)), size);
    }
    Call call = {inputs, most_of(count, strlen(kernel->inputs)), false, make_output, last_to_first};
    const char *error = kernel->run(&call);
    give(error ? error : "", error ? strlen(error) : 0);
    for (size_t index = 0; !error && index < strlen(kernel->outputs); index++) {
        give(&kernel->outputs[index], 1);
        give(outputs[index].shape, outputs[index].rank * sizeof(int64_t));
        give(outputs[index].data, output_bytes[index]);
        free((void *)outputs[index].data);
    }
    fflush(stdout);
    for (size_t index = 0; index < count; index++) free((void *)inputs[index].data);
}

int main(int count, char **arguments) {
    while (true) answer(kernels_named(arguments[1]));
}
