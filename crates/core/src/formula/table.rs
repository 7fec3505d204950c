//! Which formula prices which operator, and which arguments it reads.

use tch_flops_report::Dtype::{self, Int8};

use super::amount::Amount;
use super::definition::{Formula, MultiplyAdds};
use super::operands::Operands;
use super::{attention, convolution, product, recurrent};

const fn formula(
    price: fn(&Operands<'_>) -> Option<Amount>,
    operands: &'static [&'static str],
    operators: &'static str,
) -> Formula {
    Formula { operators, operands, price: MultiplyAdds::Work(price), dtype: None }
}

impl Formula {
    const fn computing_in(self, dtype: Dtype) -> Self {
        Self { dtype: Some(dtype), ..self }
    }
}

const INPUT: &str = "input|self|X|x|qx";
const FILTER: &str = "weight|packed_weight|W|qw";
const QKV: &[&str] = &["query|q", "key|k", "value|v"];

#[rustfmt::skip]
pub(super) static FORMULAS: &[Formula] = &[
    Formula {
        price: MultiplyAdds::OfAProduct,
        operands: &["mat1|batch1|mat|self", "mat2|batch2|vec|tensor|other"],
        operators: "mm bmm addmm addmm_ baddbmm baddbmm_ addbmm addbmm_ _addmm_activation mv addmv addmv_ dot vdot
            _int_mm _sparse_addmm sspaddmm hspmm _sparse_sparse_matmul _sparse_mm_reduce_impl",
        dtype: None,
    },
    formula(product::vector_dots, &["x", "y"], "linalg_vecdot"),
    formula(product::pairwise, &["self", "mat2"], "_foreach_mm"),
    formula(product::two_products, &["a", "b", "c", "d"], "inductor::_mm_plus_mm"),
    formula(product::outer, &["vec1|self", "vec2"], "addr addr_ ger"),
    formula(product::trilinear, &["i1", "i2", "i3"], "_trilinear"),
    formula(product::sampled, &["mat1", "mat2"], "sparse_sampled_addmm"),
    formula(product::sparse_reduce_backward, &["self", "weight"], "_sparse_mm_reduce_impl_backward"),
    formula(product::semi_structured_linear, &["input", "weight"], "_sparse_semi_structured_linear"),
    formula(product::semi_structured, &["mat2|dense_B", "mat1|compressed_A"],
        "_sparse_semi_structured_mm _sparse_semi_structured_addmm _cslt_sparse_mm"),
    formula(product::grouped, &["self", "mat2"], "_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2"),
    formula(product::linear, &["mat1|input|self|X|inp|qa", "mat2|weight|W|ORI_W|packed_weights|qb"],
        "linear mkldnn_linear mkldnn::_linear_pointwise mkl::_mkl_linear _scaled_mm _scaled_mm_v2 _scaled_addmm
         _scaled_addmm_ _weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu
         _weight_int4pack_mm_with_scales_and_zeros _dyn_quant_matmul_4bit _mixed_dtypes_linear
         quantized::int4mm_packed_weight_cpu quantized::matmul"),
    formula(product::linear, &[INPUT],
        "fbgemm_linear_int8_weight fbgemm_linear_int8_weight_fp32_activation _wrapped_quantized_linear_prepacked
         quantized::linear quantized::linear_relu quantized::linear_leaky_relu quantized::linear_tanh
         quantized::linear_dynamic quantized::linear_relu_dynamic
         quantized::linear_with_input_q_dq_qweight_dq_output_fp32
         quantized::linear_with_input_q_dq_qweight_dq_relu_output_fp32 _quantized::linear _quantized::linear_dynamic
         _quantized::wrapped_quantized_linear _quantized::_wrapped_quantized_linear_prepacked
         onednn::qlinear_pointwise").computing_in(Int8),
    formula(product::linear, &[INPUT],
        "fbgemm_linear_fp16_weight fbgemm_linear_fp16_weight_fp32_activation quantized::linear_dynamic_fp16
         quantized::linear_relu_dynamic_fp16 quantized::linear_dynamic_fp16_unpacked_weight
         _quantized::wrapped_fbgemm_linear_fp16_weight onednn::linear_dynamic_fp16 onednn::linear_relu_dynamic_fp16"),
    formula(product::linear_backward, &["grad_output", "weight"], "linear_backward mkldnn_linear_backward"),
    formula(product::linear_gradient, &["grad_output", "weight"],
        "mkldnn_linear_backward_input mkldnn_linear_backward_weights"),

    formula(convolution::forward, &[INPUT, FILTER],
        "convolution _convolution convolution_overrideable mkldnn_convolution _nnpack_spatial_convolution
         _slow_conv2d_forward slow_conv3d_forward slow_conv_dilated2d slow_conv_dilated3d slow_conv_transpose2d
         slow_conv_transpose3d _conv_depthwise2d conv_depthwise3d cudnn_convolution cudnn_convolution_relu
         cudnn_convolution_add_relu cudnn_convolution_transpose miopen_convolution miopen_convolution_relu
         miopen_convolution_add_relu miopen_convolution_transpose miopen_depthwise_convolution _mps_convolution
         _mps_convolution_transpose mkldnn::_convolution_pointwise mkldnn::_convolution_pointwise_
         mkldnn::_convolution_transpose_pointwise"),
    formula(convolution::forward, &[INPUT, FILTER],
        "quantized::conv1d quantized::conv2d quantized::conv3d quantized::conv1d_relu quantized::conv2d_relu
         quantized::conv3d_relu quantized::conv2d_add quantized::conv2d_add_relu quantized::conv1d_dynamic
         quantized::conv2d_dynamic quantized::conv3d_dynamic quantized::conv_transpose1d quantized::conv_transpose2d
         quantized::conv_transpose3d quantized::conv_transpose1d_dynamic quantized::conv_transpose2d_dynamic
         quantized::conv_transpose3d_dynamic _quantized::conv2d _quantized::conv3d _quantized::conv2d_relu
         _quantized::conv3d_relu _quantized::conv_transpose1d _quantized::conv_transpose2d onednn::qconv_pointwise
         onednn::qconv1d_pointwise onednn::qconv2d_pointwise onednn::qconv3d_pointwise").computing_in(Int8),
    formula(convolution::backward, &["grad_output", INPUT, "weight"],
        "convolution_backward convolution_backward_overrideable _slow_conv2d_backward mps_convolution_backward
         mps_convolution_transpose_backward"),
    formula(convolution::time_first, &["self", "weight"], "conv_tbc"),
    formula(convolution::time_first_backward, &["self", "weight"], "conv_tbc_backward"),

    formula(attention::forward, QKV,
        "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention
         _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
         _scaled_dot_product_fused_attention_overrideable _scaled_dot_product_attention_math_for_mps
         _triton_scaled_dot_attention _flash_attention_forward _flash_attention_forward_no_dropout_inplace
         _efficient_attention_forward _cudnn_attention_forward _cudnn_attention_forward_no_dropout_inplace"),
    Formula { price: MultiplyAdds::WithRebuild(attention::backward), operands: QKV, dtype: None, operators:
        "_scaled_dot_product_flash_attention_for_cpu_backward _scaled_dot_product_flash_attention_backward
         _scaled_dot_product_efficient_attention_backward _scaled_dot_product_cudnn_attention_backward
         _scaled_dot_product_fused_attention_overrideable_backward _flash_attention_backward
         _efficient_attention_backward _cudnn_attention_backward" },

    formula(recurrent::forward, &["input", "weight1", "weight0"], "mkldnn_rnn_layer"),
    formula(recurrent::backward, &["input", "weight2", "weight1"], "mkldnn_rnn_layer_backward"),
    formula(recurrent::forward, &["input", "weight|params"], "_cudnn_rnn miopen_rnn _lstm_mps"),
    formula(recurrent::backward, &["input", "weight|params"], "_cudnn_rnn_backward miopen_rnn_backward lstm_mps_backward"),
    formula(recurrent::quantized, &["input|data", "hx"],
        "quantized_lstm quantized_gru quantized_lstm_cell quantized_gru_cell quantized_rnn_relu_cell
         quantized_rnn_tanh_cell quantized::quantized_lstm_cell_dynamic quantized::quantized_gru_cell_dynamic
         quantized::quantized_rnn_relu_cell_dynamic quantized::quantized_rnn_tanh_cell_dynamic").computing_in(Int8),
];
