//! Which of CUDA's libraries runs an operator, and so whether its fp32 work is rounded to tf32.

use crate::call::{Call, Layout, Value};

/// Products with a vector have no use for tensor cores.
const WITH_VECTORS: [&str; 9] = ["mv", "addmv", "addmv_", "dot", "vdot", "linalg_vecdot", "addr", "addr_", "ger"];

/// What decides whether a call's 32-bit work runs as TF32. The default is that of a CPU.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Hash)]
pub struct Tf32 {
    /// Whether cuBLAS may round.
    pub cublas: bool,
    /// Whether cuDNN's convolutions may.
    pub cudnn_convolution: bool,
    /// Whether cuDNN's RNNs may.
    pub cudnn_rnn: bool,
    /// If not, convolutions run as cuBLAS's products.
    pub is_cudnn_enabled: bool,
    /// One bit for each of the first arguments, which is set if that one is laid out channels last.
    pub channels_last: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Library {
    Cublas,
    CudnnConvolution,
    CudnnRnn,
    /// libtorch chooses for each call: cuDNN, cuBLAS or a depthwise kernel of its own.
    AnyConvolution,
    /// No setting rounds its work. Fused attention in fp32 keeps fp32's precision.
    Other,
}

impl Library {
    pub fn of(operator: &str) -> Self {
        let name = operator.rsplit("::").next().unwrap_or(operator);
        match name {
            "convolution" | "_convolution" | "convolution_backward" => Self::AnyConvolution,
            _ if name.starts_with("cudnn_convolution") => Self::CudnnConvolution,
            _ if name.starts_with("_cudnn_rnn") => Self::CudnnRnn,
            _ if ["attention", "depthwise", "miopen"].iter().any(|word| name.contains(word)) => Self::Other,
            _ if WITH_VECTORS.contains(&name) => Self::Other,
            _ => Self::Cublas,
        }
    }

    /// `operands` has the positions of the call's operands. A convolution's last two are its input and its filter.
    #[inline(never)]
    pub fn runs_as_tf32(self, call: &Call<'_>, operands: &[usize], tf32: Tf32) -> bool {
        let is_sparse =
            |value: &Value<'_>| value.tensors().any(|tensor| matches!(tensor.layout, Layout::Sparse { .. }));
        let cudnn_may_round = || tf32.cudnn_convolution && call.int("allow_tf32") != Some(0);
        match self {
            Self::Cublas => tf32.cublas && !call.arguments.iter().any(is_sparse),
            Self::CudnnConvolution => cudnn_may_round(),
            Self::CudnnRnn => tf32.cudnn_rnn,
            Self::AnyConvolution => {
                let has_cudnn = tf32.is_cudnn_enabled && call.int("cudnn_enabled") != Some(0);
                let is_channels_last = |&position: &usize| u32::from(tf32.channels_last) >> position & 1 == 1;
                let has_channels_last = operands.iter().rev().take(2).any(is_channels_last);
                // cuDNN gets a depthwise convolution in fp32 only if it is channels last.
                match (is_depthwise(call), has_cudnn) {
                    (true, _) => has_cudnn && has_channels_last && cudnn_may_round(),
                    (false, true) => cudnn_may_round(),
                    (false, false) => tf32.cublas,
                }
            }
            Self::Other => false,
        }
    }
}

/// Each of several groups has one input channel.
fn is_depthwise(call: &Call<'_>) -> bool {
    let channels_per_group = call.shape("weight").and_then(|filter| filter.get(1).copied());
    !call.flag("transposed") && call.int("groups") > Some(1) && channels_per_group == Some(1)
}
