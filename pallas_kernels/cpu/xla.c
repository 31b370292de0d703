// The operations as targets of XLA's custom calls.

#include "kernels.h"
#include "xla.h"

XLA_FFI_Error *xla_matmul(XLA_FFI_CallFrame *call) {
    if (only_asks(call, 0)) return 0;
    matmul(ARRAY(0), INPUT(1)->data, INPUT(0)->data, OUTPUT(0)->data, INPUT(0)->dims[0], INPUT(0)->dims[1]);
    return 0;
}

XLA_FFI_Error *xla_run_experts(XLA_FFI_CallFrame *call) {
    if (only_asks(call, 0)) return 0;
    run_experts(ARRAY(0), INPUT(1)->data, INPUT(2)->data, INPUT(0)->data, OUTPUT(0)->data, INPUT(2)->dims[0],
                INPUT(2)->dims[1], *(float *)ARRAY(1), OUTPUT(1)->data, OUTPUT(2)->data);
    return 0;
}

XLA_FFI_Error *xla_causal_attention(XLA_FFI_CallFrame *call) {
    if (only_asks(call, 0)) return 0;
    causal_attention(ARRAY(0), INPUT(0)->data, INPUT(1)->data, INPUT(2)->data, INPUT(3)->data, INPUT(4)->data,
                     OUTPUT(0)->data);
    return 0;
}
