// All the kernels, for one instruction set. build.py compiles this once for each, and names the TABLE.

#include "activations.h"
#include "attention.h"
#include "head.h"
#include "int8.h"

const Kernel TABLE[KERNEL_COUNT] = {
    {"TreeAttention", "fffflllfffl", "f", tree_attention},
    {"BiasedAttention", "ffffff", "f", biased_attention},
    {"Activate", "flff", "f", activate},
    {"Round", "fflfffl", "bff", round_activation},
    {"Unround", "ifffff", "f", unround_product},
    {"Summarise", "f", "f", summarise},
    {"Moments", "ffF", "f", moments},
    {"Ranks", "lfF", "l", ranks},
    {"Top", "lF", "fl", top},
    {"Pick", "llF", "f", pick},
};
