#include <string.h>

#include "kernels.h"

const Kernel *kernels_named(const char *instruction_set) {
#if defined(__aarch64__)
    if (!strcmp(instruction_set, "neon")) return kernels_neon;
#else
    if (!strcmp(instruction_set, "avx512")) return kernels_avx512;
    if (!strcmp(instruction_set, "avx2")) return kernels_avx2;
#endif
    return NULL;
}
