// Launching a GPU's kernel for XLA, on a stream or as a node of a command buffer. binaries/launching.py has the rest.

#include <stdatomic.h>

#include "xla.h"
#include "xla/ffi/api/record_c_api.h"

enum { BUCKETS = 4096, THREADS = 128, OVERLAPS = 6 };  // the last is the driver's PROGRAMMATIC_STREAM_SERIALIZATION

typedef struct Loaded {
    struct Loaded *next;
    int64_t number, device;
    const char *error, *name, *cubin;
    int64_t cubin_bytes, blocks, shared_bytes, overlaps, parameters;
    const int32_t *buffers;  // for each parameter: its place among the inputs and then the outputs
    void *function;
    int64_t hands_over;  // a further parameter: see binaries/overlap.py
} Loaded;

typedef struct { int64_t id; int value; char unused[60]; } Attribute;
typedef struct { unsigned grid[3], block[3], shared_bytes; void *stream; Attribute *attributes; unsigned count; } Launch;

static Loaded *(*load)(int64_t number, int64_t device);
static int (*launch)(const Launch *, void *function, void **parameters, void **extra);
static int (*error_name)(int status, const char **name);
static Loaded *_Atomic known[BUCKETS];

void use_driver(void *loader, void *launcher, void *namer) { load = loader, launch = launcher, error_name = namer; }

static XLA_FFI_Error *fail(XLA_FFI_CallFrame *call, const char *message) {
    return call->api->XLA_FFI_Error_Create(
        &(XLA_FFI_Error_Create_Args){XLA_FFI_Error_Create_Args_STRUCT_SIZE, 0, message, XLA_FFI_Error_Code_INTERNAL});
}

static const Loaded *find(int64_t number, int64_t device) {
    Loaded *_Atomic *bucket = known + (uint64_t)number % BUCKETS, *own;
    for (own = *bucket; own; own = own->next)
        if (own->number == number && own->device == device) return own;
    if (!(own = load(number, device))->error)
        while (!atomic_compare_exchange_weak(bucket, &own->next, own)) {}
    return own;
}

static void **buffer(XLA_FFI_CallFrame *call, int64_t place) {
    return &(place < call->args.size ? INPUT(place) : OUTPUT(place - call->args.size))->data;
}

static XLA_FFI_Error *execute(XLA_FFI_CallFrame *call, const Loaded *kernel) {
    XLA_FFI_Stream_Get_Args stream = {XLA_FFI_Stream_Get_Args_STRUCT_SIZE, 0, call->ctx};
    XLA_FFI_Error *error = call->api->XLA_FFI_Stream_Get(&stream);
    if (error) return error;
    void *parameters[kernel->parameters + 1];
    parameters[kernel->parameters] = (void *)&kernel->hands_over;
    for (int i = 0; i < kernel->parameters; i++) parameters[i] = buffer(call, kernel->buffers[i]);
    const Launch shape = {
        {kernel->blocks, 1, 1}, {THREADS, 1, 1}, kernel->shared_bytes, stream.stream, &(Attribute){OVERLAPS, 1},
        kernel->overlaps,
    };
    const int status = launch(&shape, kernel->function, parameters, 0);
    if (!status) return 0;
    const char *name = 0;
    error_name(status, &name);
    return fail(call, name ? name : "a kernel could not be launched");
}

static XLA_FFI_Error *record(XLA_FFI_CallFrame *call, const Loaded *kernel) {
    XLA_FFI_InvokeContext_FindExtension_Args found = {
        XLA_FFI_InvokeContext_FindExtension_Args_STRUCT_SIZE, 0, call->ctx, XLA_FFI_Extension_Record,
    };
    XLA_FFI_Error *error = call->api->XLA_FFI_InvokeContext_FindExtension(&found);
    if (error) return error;
    if (!found.extension || found.extension->id.major_version != XLA_FFI_Extension_Record_MajorVersion)
        return fail(call, "this version of XLA records launches in another way");
    XLA_FFI_RecordFrame *frame = ((const XLA_FFI_Record_Extension *)found.extension)->record_frame;
    if (kernel->shared_bytes) return frame->api->request_stream_capture(frame->record_ctx);  // see MAX_STATIC_BYTES
    XLA_FFI_KernelArg each[kernel->parameters + 1];
    each[kernel->parameters] = (XLA_FFI_KernelArg){&kernel->hands_over, 8, XLA_FFI_KernelArgType_HostValue};
    for (int i = 0; i < kernel->parameters; i++)
        each[i] = (XLA_FFI_KernelArg){*buffer(call, kernel->buffers[i]), 0, XLA_FFI_KernelArgType_DevicePtr};
    const XLA_FFI_KernelArgs parameters = {each, kernel->parameters + 1};
    if (frame->action == XLA_FFI_RecordAction_Update)
        return frame->api->update_launch(frame->record_ctx, frame->commands[0], &parameters);
    return frame->api->create_launch(
        frame->record_ctx, kernel->name, kernel->cubin, kernel->cubin_bytes, XLA_FFI_SourceFormat_CUBIN,
        (XLA_FFI_LaunchDims){{kernel->blocks, 1, 1}, {THREADS, 1, 1}}, 0, kernel->overlaps,
        &parameters, 0, 0, frame->commands + (*frame->num_commands)++);
}

XLA_FFI_Error *xla_launch(XLA_FFI_CallFrame *call) {
    if (only_asks(call, XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE)) return 0;
    XLA_FFI_DeviceOrdinal_Get_Args device = {XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE, 0, call->ctx};
    XLA_FFI_Error *error = call->api->XLA_FFI_DeviceOrdinal_Get(&device);
    if (error) return error;
    const Loaded *kernel = find(*(int64_t *)((XLA_FFI_Scalar *)call->attrs.attrs[0])->value, device.device_ordinal);
    if (kernel->error) return fail(call, kernel->error);
    return (call->stage == XLA_FFI_ExecutionStage_RECORD ? record : execute)(call, kernel);
}

// JAX drops the handler that records when it registers a target. So this one is run once, and registers that itself.
XLA_FFI_Error *xla_register(XLA_FFI_CallFrame *call) {
    if (only_asks(call, 0)) return 0;
    return call->api->XLA_FFI_Handler_Register(&(XLA_FFI_Handler_Register_Args){
        XLA_FFI_Handler_Register_Args_STRUCT_SIZE, 0, *(XLA_FFI_ByteSpan *)call->attrs.attrs[0], {"CUDA", 4},
        {.execute = xla_launch, .record = xla_launch}, XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE,
    });
}
