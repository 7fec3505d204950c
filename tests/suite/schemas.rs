//! That every operator of this libtorch is classed, and the formulas of kernels that need a device.

use rstest::rstest;
use tch_flops::{Causal, Dtype};
use tch_flops_core::{Class, Cost, Value};
use tch_flops_observer::operators;

#[test]
fn every_overload_in_the_dispatcher_has_a_class() {
    let operators = operators().unwrap();
    let unknown: Vec<_> =
        operators.iter().filter(|op| matches!(op.class, Class::Unknown)).map(|op| &op.schema).collect();
    assert!(
        operators.len() > 2500 && unknown.is_empty(),
        "give these a formula, or a line in crates/core/src/formula/classes: {unknown:?}"
    );
}

fn t(shape: &'static [i64]) -> Value<'static> {
    Value::dense(shape, Dtype::Fp16)
}

/// Prices recorded shapes against the real schema. `None` if this libtorch lacks the operator.
fn price(operator: &str, given: &[(&str, Value<'static>)], causal: Causal) -> Option<Cost> {
    let operators = operators().unwrap();
    let found =
        operators.iter().find(|op| *op.schema.name == format!("aten::{operator}") && op.schema.overload.is_empty())?;
    assert!(given.iter().all(|(name, _)| *name == "->" || found.schema.position(name).is_some()), "{:?}", found.schema);
    let value =
        |name: &str| given.iter().find(|(given, _)| *given == name).map_or(Value::None, |(_, value)| value.clone());
    let arguments: Vec<_> = found.schema.arguments.iter().map(|name| value(name)).collect();
    let (formula, results) = (found.class.formula().unwrap(), [value("->")]);
    let call = found.call(&arguments, &results);
    Some(formula.price(&call, formula.dtype(&call), causal).unwrap())
}

fn qkv(
    query: &'static [i64],
    key: &'static [i64],
    more: &[(&'static str, Value<'static>)],
) -> Vec<(&'static str, Value<'static>)> {
    [&[("query", t(query)), ("key", t(key)), ("value", t(key))], more].concat()
}

const PACKED: Value<'static> = Value::Ints(&[0, 4, 16]);
const TRUE: Value<'static> = Value::Int(1);

fn lstm_weights() -> Value<'static> {
    Value::List(vec![t(&[80, 10]), t(&[80, 6]), t(&[80]), t(&[80]), t(&[6, 20])])
}

#[rstest]
#[case("_efficient_attention_forward", qkv(&[2, 1024, 16, 64], &[2, 1024, 16, 64], &[]), 8_589_934_592)]
#[case("_efficient_attention_forward", qkv(&[1, 16, 2, 8], &[1, 16, 2, 8], &[("cu_seqlens_q", PACKED), ("cu_seqlens_k", PACKED)]), 10_240)]
#[case("_flash_attention_forward", qkv(&[16, 2, 8], &[16, 1, 8], &[("cum_seq_q", PACKED), ("cum_seq_k", PACKED)]), 10_240)]
#[case("_flash_attention_forward", qkv(&[2, 1, 8, 8], &[2, 99, 2, 8], &[("seqused_k", Value::Ints(&[5, 7]))]), 4 * 8 * 8 * (5 + 7))]
#[case("_cudnn_attention_forward", qkv(&[16, 2, 8], &[16, 2, 8], &[("cum_seq_q", PACKED), ("cum_seq_k", PACKED)]), 10_240)]
#[case("_cudnn_attention_forward", qkv(&[1, 8, 16, 8], &[1, 2, 16, 8], &[]), 65_536)]
#[case("_scaled_dot_product_flash_attention", qkv(&[1, 8, 16, 8], &[1, 2, 16, 8], &[]), 65_536)]
#[case("_scaled_dot_product_cudnn_attention", qkv(&[1, 8, 16, 8], &[1, 2, 32, 8], &[]), 2 * 65_536)]
#[case("_scaled_dot_product_attention_math_for_mps", qkv(&[2, 16, 8], &[2, 16, 8], &[]), 16_384)]
#[case("_scaled_dot_product_efficient_attention", vec![("query", t(&[1, 2, 16, 24])), ("key", t(&[1, 2, 16, 24])), ("value", t(&[1, 2, 16, 16]))], 122_880 / 3)]
#[case("_cudnn_rnn", vec![("input", t(&[5, 3, 10])), ("weight", lstm_weights())], 2 * 15 * (800 + 480 + 120))]
#[case("_cudnn_rnn_backward", vec![("input", t(&[9, 10])), ("weight", lstm_weights()), ("output_mask", Value::Ints(&[1, 1, 1, 1]))], 2 * 2 * 9 * 1400)]
#[case("_cudnn_rnn_backward", vec![("input", t(&[9, 10])), ("weight", lstm_weights()), ("output_mask", Value::Ints(&[1, 1, 1, 0]))], 2 * 9 * 1400)]
#[case("_lstm_mps", vec![("input", t(&[5, 3, 10])), ("params", Value::List(vec![t(&[80, 10]), t(&[80, 20])]))], 72_000)]
#[case("cudnn_convolution", vec![("self", t(&[1, 32, 8, 8])), ("weight", t(&[32, 1, 3, 3])), ("->", t(&[1, 32, 8, 8]))], 110_592 / 3)]
#[case("cudnn_convolution_transpose", vec![("self", t(&[1, 4, 5, 5])), ("weight", t(&[4, 8, 2, 2])), ("->", t(&[1, 8, 10, 10]))], 19_200 / 3)]
#[case("linear_backward", vec![("grad_output", t(&[8, 32])), ("weight", t(&[32, 16])), ("output_mask", Value::Ints(&[0, 1, 1]))], 8192)]
#[case("_scaled_mm", vec![("self", t(&[32, 16])), ("->", t(&[32, 32]))], 32_768)]
#[case("_weight_int4pack_mm", vec![("self", t(&[32, 16])), ("mat2", t(&[4, 1, 32, 1])), ("->", t(&[32, 32]))], 32_768)]
#[case("_cslt_sparse_mm", vec![("dense_B", t(&[16, 32])), ("->", t(&[32, 32]))], 32_768 / 2)]
#[case("_scaled_grouped_mm", vec![("self", t(&[40, 16])), ("mat2", t(&[4, 16, 32])), ("offs", Value::Ints(&[8, 8, 24, 32]))], 32_768)]
#[case("_grouped_mm", vec![("self", t(&[16, 40])), ("mat2", t(&[40, 32])), ("offs", Value::Ints(&[8, 32]))], 32_768)]
fn device_kernels_on_recorded_shapes(
    #[case] operator: &str,
    #[case] arguments: Vec<(&str, Value<'static>)>,
    #[case] work: u128,
) {
    match price(operator, &arguments, Causal::Full) {
        Some(cost) => assert_eq!(cost, Cost { work, rebuild: 0 }),
        None => assert!(
            [
                "_cudnn_attention_forward",
                "_scaled_dot_product_attention_math_for_mps",
                "_scaled_grouped_mm",
                "_grouped_mm"
            ]
            .contains(&operator)
        ),
    }
}

/// Two queries and four keys, in one head of size 8.
#[rstest]
#[case::from_the_start("_scaled_dot_product_efficient_attention_backward", qkv(&[1, 1, 2, 8], &[1, 1, 4, 8], &[("is_causal", TRUE)]), 1 + 2)]
#[case::from_the_end("_flash_attention_backward", qkv(&[1, 2, 1, 8], &[1, 4, 1, 8], &[("is_causal", TRUE)]), 3 + 4)]
#[case::by_mask_type("_efficient_attention_backward", qkv(&[1, 2, 1, 8], &[1, 4, 1, 8], &[("custom_mask_type", Value::Int(2))]), 3 + 4)]
#[case::windowed("_flash_attention_backward", qkv(&[1, 2, 1, 8], &[1, 4, 1, 8], &[("is_causal", TRUE), ("window_size_left", TRUE)]), 2 + 2)]
fn a_causal_backward_is_charged_for_its_unmasked_pairs(
    #[case] operator: &str,
    #[case] arguments: Vec<(&str, Value<'static>)>,
    #[case] pairs: u128,
) {
    let cost = |pairs| Some(Cost { work: 4 * 2 * 8 * pairs, rebuild: 2 * 8 * pairs });
    assert_eq!(
        [Causal::Unmasked, Causal::Full].map(|causal| price(operator, &arguments, causal)),
        [cost(pairs), cost(2 * 4)]
    );
}
