"""Our own operators for a CPU, in C. Start with kernels.h. build.py compiles them, and library.py loads the result."""
