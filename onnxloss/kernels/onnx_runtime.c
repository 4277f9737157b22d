// Offer the kernels to ONNX Runtime as custom operators. They run on the session's own threads.

#include "onnx_runtime.h"

#include <stdlib.h>
#include <string.h>

#include "kernels.h"

#if defined(_WIN32)
#define EXPORTED __declspec(dllexport)
#else
#define EXPORTED __attribute__((visibility("default")))
#endif

#define DECLARE(place, name, parameters) static void *(*name)parameters;
API_FUNCTIONS(DECLARE)
static void (*ReleaseTensorTypeAndShapeInfo)(void *info);

typedef struct {
    CustomOp base;
    const Kernel *kernel;
} Operator;

typedef struct {
    Call base;
    void *context, *status;  // the first error of ONNX Runtime's
} RuntimeCall;

static const Kernel *chosen;
static Operator operators[KERNEL_COUNT];
static void *domain;  // made once, and shared by all sessions

static void *make_output(Call *call, size_t index, int rank, const int64_t *shape) {
    RuntimeCall *own = (RuntimeCall *)call;
    void *value = NULL, *data = NULL;
    if (!own->status) own->status = KernelContext_GetOutput(own->context, index, shape, rank, &value);
    if (!own->status && value) own->status = GetTensorMutableData(value, &data);
    call->failed |= own->status || !value;
    return data;
}

static void in_parallel(Call *call, void (*task)(void *, size_t), size_t count, void *work) {
    RuntimeCall *own = (RuntimeCall *)call;
    if (count == 1) task(work, 0);
    if (count > 1) own->status = KernelContext_ParallelFor(own->context, task, count, 0, work);
}

static void *read_input(void *context, size_t index, Tensor *tensor) {
    void *value, *info, *data, *status;
    if ((status = KernelContext_GetInput(context, index, &value)) || !value) return status;
    if ((status = GetTensorMutableData(value, &data)) || (status = GetTensorTypeAndShape(value, &info))) return status;
    size_t rank = 0;
    if (!(status = GetDimensionsCount(info, &rank)))
        status = rank > MOST_AXES ? CreateStatus(STATUS_FAIL, "an input has too many axes")
                                  : GetDimensions(info, tensor->shape, rank);
    ReleaseTensorTypeAndShapeInfo(info);
    tensor->rank = (int)rank;
    tensor->data = data;
    return status;
}

static void *compute(void *state, void *context) {
    const Kernel *kernel = state;
    size_t given;
    RuntimeCall call = {
        {.output = make_output, .in_parallel = in_parallel}, context, KernelContext_GetInputCount(context, &given)};
    if (call.status) return call.status;
    size_t count = given > strlen(kernel->inputs) ? given : strlen(kernel->inputs);
    Tensor *inputs = calloc(count, sizeof(Tensor));
    if (!inputs) return CreateStatus(STATUS_FAIL, OUT_OF_MEMORY);
    for (size_t index = 0; index < count && !call.status; index++) {
        inputs[index].rank = ABSENT;
        if (index < given) call.status = read_input(context, index, &inputs[index]);
    }
    call.base.inputs = inputs;
    call.base.input_count = count;
    const char *error = call.status ? NULL : kernel->run(&call.base);
    free(inputs);
    return call.status || !error ? call.status : CreateStatus(STATUS_FAIL, error);
}

static const Kernel *kernel_of(const CustomOp *op) { return ((const Operator *)op)->kernel; }
static int type_of(char letter) {
    return letter == 'l' ? TYPE_INT64 : letter == 'i' ? TYPE_INT32 : letter == 'b' ? TYPE_UINT8 : TYPE_FLOAT;
}

static const char *name(const CustomOp *op) { return kernel_of(op)->name; }
static const char *provider(const CustomOp *op) { return "CPUExecutionProvider"; }
static int input_type(const CustomOp *op, size_t index) { return type_of(kernel_of(op)->inputs[index]); }
static int output_type(const CustomOp *op, size_t index) { return type_of(kernel_of(op)->outputs[index]); }
static size_t input_count(const CustomOp *op) { return strlen(kernel_of(op)->inputs); }
static size_t output_count(const CustomOp *op) { return strlen(kernel_of(op)->outputs); }
static int output_kind(const CustomOp *op, size_t index) { return IS_REQUIRED; }
static int default_memory(const CustomOp *op, size_t index) { return 0; }
static int one(const CustomOp *op) { return 1; }
static void destroy(void *state) {}

// A kernel says for itself which inputs it needs.
static int input_kind(const CustomOp *op, size_t index) {
    const char *letters = kernel_of(op)->inputs;
    return letters[index] == 'F' ? IS_VARIADIC : index == 0 || strchr(letters, 'F') ? IS_REQUIRED : IS_OPTIONAL;
}

static void *create(const CustomOp *op, const void *api, const void *info, void **state) {
    *state = (void *)kernel_of(op);
    return NULL;
}

// Call this once, before any session is given the library. Returns whether this build has that instruction set.
EXPORTED int onnxloss_use(const char *instruction_set) { return (chosen = kernels_named(instruction_set)) != NULL; }

static void *make_domain(void *const *api) {
#define FIND(place, name, parameters) name = (void *(*)parameters)api[place];
    API_FUNCTIONS(FIND)
    ReleaseTensorTypeAndShapeInfo = (void (*)(void *))api[PLACE_OF_ReleaseTensorTypeAndShapeInfo];
    if (!chosen) return CreateStatus(STATUS_FAIL, "onnxloss_use has not been called");
    void *status = CreateCustomOpDomain("onnxloss.kernels", &domain);
    for (int index = 0; index < KERNEL_COUNT && !status; index++) {
        operators[index].kernel = &chosen[index];
        operators[index].base = (CustomOp){
            .version = API_VERSION,
            .GetName = name,
            .GetExecutionProviderType = provider,
            .GetInputType = input_type,
            .GetInputTypeCount = input_count,
            .GetInputCharacteristic = input_kind,
            .GetOutputType = output_type,
            .GetOutputTypeCount = output_count,
            .GetOutputCharacteristic = output_kind,
            .GetInputMemoryType = default_memory,
            .GetVariadicInputMinArity = one,
            .GetVariadicInputHomogeneity = one,
            .GetVariadicOutputMinArity = one,
            .GetVariadicOutputHomogeneity = one,
            .CreateKernelV2 = create,
            .KernelComputeV2 = compute,
            .KernelDestroy = destroy,
        };
        status = CustomOpDomain_Add(domain, &operators[index]);
    }
    return status;
}

// ONNX Runtime calls this for each session. Python's lock keeps two calls apart.
EXPORTED void *RegisterCustomOps(void *options, const ApiBase *base) {
    void *status = domain ? NULL : make_domain(base->GetApi(API_VERSION));
    return status ? status : AddCustomOpDomain(options, domain);
}
