// A CUDA device that computes nothing. It lets the real onnxruntime-gpu place nodes, choose kernels and
// allocate, and counts what it asks for. build.py adds a do-nothing body for every call not written here.
#include <driver_types.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { LAUNCHES, BAD_LAUNCHES, SYNCS, UPLOADED_BYTES, DOWNLOADED_BYTES, HELD_BYTES, PEAK_BYTES, COUNTERS };
enum { SLOTS = 65536, COMPUTE_CAPABILITY_MAJOR = 75 };

long standin_counters[COUNTERS];
static int last_error, allocations, kernels;
static struct { void *at; size_t size; } allocation[SLOTS];
static struct { const void *function; const char *name; long launches; } kernel[SLOTS];
static __thread struct { dim3 grid, block; size_t shared; void *stream; } pending;

static long setting(const char *name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }
static long capacity(void) { return setting("STANDIN_MIB", 80 << 10) << 20; }
static int generation(void) { return setting("STANDIN_GENERATION", 8); }

// For device.py

void standin_reset(void) {
  long held = standin_counters[HELD_BYTES];
  memset(standin_counters, 0, sizeof standin_counters);
  standin_counters[HELD_BYTES] = standin_counters[PEAK_BYTES] = held;
  for (int i = 0; i < kernels; i++) kernel[i].launches = 0;
}

long standin_launches_of(const char *part_of_name) {
  long total = 0;
  for (int i = 0; i < kernels; i++)
    if (strstr(kernel[i].name, part_of_name)) total += kernel[i].launches;
  return total;
}

// The device

int cudaGetDeviceCount(int *count) { *count = 1; return 0; }
int cudaGetDevice(int *device) { *device = 0; return 0; }
int cuInit(void) { return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return index ? cudaErrorInvalidDevice : 0; }
int cudaSetDevice(int index) { return index ? cudaErrorInvalidDevice : 0; }
int cuDeviceGetName(char *name, int size) { strncpy(name, "Stand-in", size); return 0; }

int cuDeviceGetAttribute(int *value, int attribute) {
  *value = attribute == COMPUTE_CAPABILITY_MAJOR ? generation() : 1;
  return 0;
}
int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cudaDriverGetVersion(int *version) { return cuDriverGetVersion(version); }
int cudaRuntimeGetVersion(int *version) { return cuDriverGetVersion(version); }
size_t cudnnGetVersion(void) { return 91900; }

int cudaGetDeviceProperties(struct cudaDeviceProp *device, int index) {
  *device = (struct cudaDeviceProp){
      .name = "stand-in", .major = generation(), .totalGlobalMem = capacity(), .warpSize = 32,
      .multiProcessorCount = 132, .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048,
      .sharedMemPerBlock = 49152, .sharedMemPerBlockOptin = 232448, .sharedMemPerMultiprocessor = 233472,
      .regsPerBlock = 65536, .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {2147483647, 65535, 65535}};
  return 0;
}

int cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int index) {
  struct cudaDeviceProp device;
  cudaGetDeviceProperties(&device, index);
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = device.major; break;
    case cudaDevAttrComputeCapabilityMinor: *value = device.minor; break;
    case cudaDevAttrMultiProcessorCount: *value = device.multiProcessorCount; break;
    case cudaDevAttrMaxThreadsPerBlock: *value = device.maxThreadsPerBlock; break;
    case cudaDevAttrMaxThreadsPerMultiProcessor: *value = device.maxThreadsPerMultiProcessor; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = device.sharedMemPerBlock; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = device.sharedMemPerBlockOptin; break;
    case cudaDevAttrWarpSize: *value = device.warpSize; break;
    case cudaDevAttrMaxGridDimX: *value = device.maxGridSize[0]; break;
    default: *value = 1;
  }
  return 0;
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *function, void *which) {
  *function = (struct cudaFuncAttributes){.ptxVersion = 90, .binaryVersion = 90, .maxThreadsPerBlock = 1024};
  return 0;
}
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { *blocks = 2; return 0; }

// Errors

int cudaPeekAtLastError(void) { return last_error; }
int cudaGetLastError(void) { int error = last_error; last_error = 0; return error; }
const char *cudaGetErrorString(int error) {
  return error == cudaErrorMemoryAllocation ? "out of memory"
       : error == cudaErrorInvalidDevice ? "invalid device ordinal"
       : error == cudaErrorInvalidConfiguration ? "invalid configuration argument" : "stand-in error";
}
const char *cudaGetErrorName(int error) { return cudaGetErrorString(error); }
const char *cudnnGetErrorString(int error) { return "stand-in error"; }
int cudnnGetLastErrorString(char *message) { *message = 0; return 0; }

// Kernels

void **__cudaRegisterFatBinary(void *binary) { static void *handle; return &handle; }
int __cudaGetKernel(const void **found, const void *function) { *found = function; return 0; }

void __cudaRegisterFunction(void *binary, const void *function, char *on_device, const char *name) {
  if (kernels < SLOTS) kernel[kernels].function = function, kernel[kernels++].name = name;
}
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *stream) {
  pending.grid = grid, pending.block = block, pending.shared = shared, pending.stream = stream;
  return 0;
}
int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void **stream) {
  *grid = pending.grid, *block = pending.block, *shared = pending.shared, *stream = pending.stream;
  return 0;
}

int cudaLaunchKernel(const void *function, dim3 grid, dim3 block) {
  standin_counters[LAUNCHES]++;
  for (int i = 0; i < kernels; i++)
    if (kernel[i].function == function) {
      kernel[i].launches++;
      if (setting("STANDIN_TRACE", 0)) fprintf(stderr, "kernel %.160s\n", kernel[i].name);
      break;
    }
  int fits = grid.x && grid.y && grid.z && grid.x <= 2147483647u && grid.y <= 65535 && grid.z <= 65535 &&
             block.x && (long)block.x * block.y * block.z <= 1024;
  if (fits) return 0;
  standin_counters[BAD_LAUNCHES]++;
  return last_error = cudaErrorInvalidConfiguration;
}
int __cudaLaunchKernel(const void *function, dim3 grid, dim3 block) { return cudaLaunchKernel(function, grid, block); }
// cuBLAS takes an int8 product (type 3) only with leading dimensions that are multiples of 4.
int cublasGemmEx(void *handle, int turn_a, int turn_b, int m, int n, int k, void *alpha, void *a, int a_type, int lda,
                 void *b, int b_type, int ldb, void *beta, void *c, int c_type, int ldc) {
  if (a_type == 3 && (lda % 4 || ldb % 4 || ldc % 4)) standin_counters[BAD_LAUNCHES]++;
  return 0;
}
int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *argument) { function(argument); return 0; }
int cudaStreamIsCapturing(void *stream, int *status) { *status = 0; return 0; }
int cudaStreamSynchronize(void) { standin_counters[SYNCS]++; return 0; }
int cudaDeviceSynchronize(void) { return cudaStreamSynchronize(); }

// Memory: reserved, and never touched. All but one constant at a time reads back from the device as 0.

int cudaMallocHost(void **at, size_t size) {
  *at = mmap(0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return 0;
}
int cudaHostAlloc(void **at, size_t size) { return cudaMallocHost(at, size); }
int cudaMemGetInfo(size_t *free, size_t *total) {
  *total = capacity(), *free = *total - standin_counters[HELD_BYTES];
  return 0;
}

int cudaMalloc(void **at, size_t size) {
  if (standin_counters[HELD_BYTES] + size > capacity()) return last_error = cudaErrorMemoryAllocation;
  if (allocations == SLOTS) abort();
  cudaMallocHost(at, size);
  allocation[allocations].at = *at, allocation[allocations++].size = size;
  standin_counters[HELD_BYTES] += size;
  if (standin_counters[HELD_BYTES] > standin_counters[PEAK_BYTES])
    standin_counters[PEAK_BYTES] = standin_counters[HELD_BYTES];
  return 0;
}

int cudaFree(void *at) {
  for (int i = 0; i < allocations; i++)
    if (allocation[i].at == at && allocation[i].size) {
      munmap(at, allocation[i].size);
      standin_counters[HELD_BYTES] -= allocation[i].size;
      allocation[i].size = 0;
    }
  return 0;
}

int cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
  if (kind == cudaMemcpyHostToDevice) standin_counters[UPLOADED_BYTES] += size;
  if (kind == cudaMemcpyDeviceToHost) standin_counters[DOWNLOADED_BYTES] += size, memset(to, 0, size);
  if (kind == cudaMemcpyHostToHost || size == sizeof(long)) memmove(to, from, size);  // Mod reads back its divisor
  return 0;
}
int cudaMemcpyAsync(void *to, const void *from, size_t size, int kind) { return cudaMemcpy(to, from, size, kind); }

// cuDNN calls that return through a later argument

int cudnnBackendCreateDescriptor(int kind, void **handle) { *handle = malloc(8); return 0; }
int cudnnGetReductionIndicesSize(void *a, void *b, void *c, void *d, size_t *size) { *size = 0; return 0; }
int cudnnGetReductionWorkspaceSize(void *a, void *b, void *c, void *d, size_t *size) { *size = 0; return 0; }
