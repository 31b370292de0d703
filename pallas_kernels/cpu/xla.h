// What every target of XLA's custom calls needs. Attributes come in the order of their names.

#include "xla/ffi/api/c_api.h"

#define INPUT(i) ((XLA_FFI_Buffer *)call->args.args[i])
#define OUTPUT(i) ((XLA_FFI_Buffer *)call->rets.rets[i])
#define ARRAY(i) ((XLA_FFI_Array *)call->attrs.attrs[i])->data

// XLA first calls each target to ask for its version and traits.
static int only_asks(XLA_FFI_CallFrame *call, XLA_FFI_Handler_Traits traits) {
    if (!call->extension_start || call->extension_start->type != XLA_FFI_Extension_Metadata) return 0;
    XLA_FFI_Metadata *metadata = ((XLA_FFI_Metadata_Extension *)call->extension_start)->metadata;
    metadata->api_version =
        (XLA_FFI_Api_Version){XLA_FFI_Api_Version_STRUCT_SIZE, 0, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    metadata->traits = traits;
    return 1;
}
