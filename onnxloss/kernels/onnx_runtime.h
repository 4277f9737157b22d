// The little of ONNX Runtime's C interface that the library uses. No wheel has its header.
//
// The interface is a table of functions that only ever grows, so each has a place that stays.
// tests/kernels/test_interface.py checks these against the real header.

#pragma once

#include <stddef.h>
#include <stdint.h>

enum { API_VERSION = 17 };

// Each function's place, name and parameters. All give NULL, or a status that is an error.
#define API_FUNCTIONS(X) \
    X(0, CreateStatus, (int code, const char *message)) \
    X(26, CreateCustomOpDomain, (const char *name, void **domain)) \
    X(27, CustomOpDomain_Add, (void *domain, const void *operation)) \
    X(28, AddCustomOpDomain, (void *options, void *domain)) \
    X(51, GetTensorMutableData, (void *value, void **data)) \
    X(61, GetDimensionsCount, (void *info, size_t *rank)) \
    X(62, GetDimensions, (void *info, int64_t *shape, size_t rank)) \
    X(65, GetTensorTypeAndShape, (void *value, void **info)) \
    X(88, KernelContext_GetInputCount, (void *context, size_t *count)) \
    X(90, KernelContext_GetInput, (void *context, size_t index, void **value)) \
    X(91, KernelContext_GetOutput, (void *context, size_t index, const int64_t *shape, size_t rank, void **value)) \
    X(274, KernelContext_ParallelFor, \
      (void *context, void (*task)(void *, size_t), size_t count, size_t batches, void *work))
enum { PLACE_OF_ReleaseTensorTypeAndShapeInfo = 99 };  // which gives nothing

enum { STATUS_FAIL = 1 };
enum { TYPE_FLOAT = 1, TYPE_UINT8 = 2, TYPE_INT32 = 6, TYPE_INT64 = 7 };
enum { IS_REQUIRED = 0, IS_OPTIONAL = 1, IS_VARIADIC = 2 };

typedef struct {
    void *const *(*GetApi)(uint32_t version);
} ApiBase;

// OrtCustomOp, as far as API_VERSION has it.
typedef struct CustomOp CustomOp;
struct CustomOp {
    uint32_t version;
    void *CreateKernel;
    const char *(*GetName)(const CustomOp *);
    const char *(*GetExecutionProviderType)(const CustomOp *);
    int (*GetInputType)(const CustomOp *, size_t index);
    size_t (*GetInputTypeCount)(const CustomOp *);
    int (*GetOutputType)(const CustomOp *, size_t index);
    size_t (*GetOutputTypeCount)(const CustomOp *);
    void *KernelCompute;
    void (*KernelDestroy)(void *state);
    int (*GetInputCharacteristic)(const CustomOp *, size_t index);
    int (*GetOutputCharacteristic)(const CustomOp *, size_t index);
    int (*GetInputMemoryType)(const CustomOp *, size_t index);
    int (*GetVariadicInputMinArity)(const CustomOp *);
    int (*GetVariadicInputHomogeneity)(const CustomOp *);
    int (*GetVariadicOutputMinArity)(const CustomOp *);
    int (*GetVariadicOutputHomogeneity)(const CustomOp *);
    void *(*CreateKernelV2)(const CustomOp *, const void *api, const void *info, void **state);
    void *(*KernelComputeV2)(void *state, void *context);
    void *InferOutputShapeFn;
    void *GetStartVersion;
    void *GetEndVersion;
};
