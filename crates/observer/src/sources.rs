//! The C++ that a front end builds at run time.

macro_rules! with_text {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../cpp/", $name)))),*] };
}

/// Each file's name and text. Put them in one folder, and compile the first.
pub const SOURCES: &[(&str, &str)] = with_text![
    "loaded.cpp",
    "arguments.h",
    "boundary.h",
    "composites.h",
    "context.h",
    "deferred_kernels.h",
    "deliver.h",
    "device_timer.h",
    "devices.cpp",
    "functions.h",
    "fused_attention.h",
    "gpu_call.h",
    "history.h",
    "kernels.h",
    "marks.h",
    "mask.h",
    "measure.cpp",
    "measurement.h",
    "measuring_callback.h",
    "operator_facts.h",
    "operators.cpp",
    "plain_values.h",
    "private_fields.h",
    "real_kernels.h",
    "recurrent_layers.h",
    "registration.h",
    "tag_kinds.h",
    "tag_list.h",
    "tags.h",
    "tensor_uses.h",
    "tensors.cpp",
    "thread.cpp",
    "values.h",
    "versions.h"
];
