//! Users' own formulas, FLOPs added by hand, and strict mode.

use rstest::rstest;
use tch::nn::{self, Module, ModuleT};
use tch_flops::{Call, Dtype, FlopCounter, Flops, add_flops, checkpoint, named};

use crate::support::*;

fn elements(call: &Call<'_>) -> u128 {
    call.output_shapes()[0].iter().product::<i64>() as u128
}

fn spectrum() -> tch::Tensor {
    ones(&[4, 16]).fft_rfft(None, -1, "backward")
}

#[test]
fn a_formula_prices_an_uncounted_operator_from_its_named_arguments() {
    let fft = |call: &Call<'_>| {
        5 * call.shape("self").unwrap()[call.ints("dim").unwrap()[0] as usize] as u128
            * call.int("onesided").unwrap() as u128
    };
    let (_, report) = FlopCounter::new().strict(true).with_formula("aten::_fft_r2c", fft).count(spectrum).unwrap();
    assert_eq!((report.total().forward, report.uncounted()), (5 * 16, &[][..]));
}

#[rstest]
#[case::counted("aten::addmm", 64)]
#[case::composite("linear", 64)]
#[case::free("softplus", LAYER + 64)]
fn a_formula_replaces_the_operators_parts_for_its_own_counter_alone(#[case] operator: &str, #[case] forward: u128) {
    let vs = store();
    let (fc, plain) = (layer(&vs, "fc"), FlopCounter::new().start().unwrap());
    let counter = FlopCounter::new().with_names(&vs).with_formula(operator, elements);
    let (_, report) = counter.count(|| backward(fc.forward(&ones(&[4, 16])).softplus())).unwrap();
    assert_eq!((report.total().forward, report.get("fc").unwrap().flops().backward), (forward, LAYER));
    assert_eq!(plain.finish().unwrap().total(), Flops::new(LAYER, LAYER, 0));
}

#[rstest]
#[case("aten::fft_r2c", "did you mean `aten::_fft_r2c` or `aten::_fft_c2c` or `aten::_fft_c2r`?")]
#[case(
    "mine::wavelet_packets",
    "use the name that the report lists under `uncounted`, and load a third party's library first"
)]
fn an_unknown_name_fails_at_start(#[case] name: &str, #[case] fix: &str) {
    let error = FlopCounter::new().with_formula(name, elements).start().unwrap_err();
    assert_eq!(
        unlined(error),
        format!(
            "the formula at tests/suite/formulas.rs:N is for `{name}`, which is not an operator of this libtorch; {fix}"
        )
    );
}

#[rstest]
#[case::panics(
    |_: &Call<'_>| panic!("no such shape"),
    "the formula for `aten::addmm` (tests/suite/formulas.rs:N) panicked, so that call is listed as uncounted; make the \
     formula handle every overload of the operator. It said: no such shape"
)]
#[case::overflows(
    |_: &Call<'_>| u128::MAX,
    "the FLOPs of `aten::addmm` (tests/suite/formulas.rs:N) take the total past 2^128, so that call is listed as \
     uncounted; check its formula and its shapes"
)]
fn a_failing_formula_fails_finish_and_not_the_step(#[case] formula: fn(&Call<'_>) -> u128, #[case] message: &str) {
    let fc = layer(&store(), "fc");
    let error =
        FlopCounter::new().with_formula("addmm", formula).count(|| backward(fc.forward(&ones(&[4, 16])))).unwrap_err();
    let report = error.report().unwrap();
    assert_eq!((&*unlined(&error), report.total(), report.uncounted().len()), (message, Flops::new(0, LAYER, 0), 1));
    assert_eq!(fc.ws.grad().sum(None).double_value(&[]), 4. * 16. * 16.);
}

#[test]
fn a_strict_counter_fails_on_uncounted_work() {
    let error = FlopCounter::new().strict(true).count(spectrum).unwrap_err();
    assert_eq!(
        unlined(&error),
        "the strict counter started at tests/suite/formulas.rs:N saw work that it cannot count: `aten::_fft_r2c`; price it \
         with `with_formula`, or turn `strict` off"
    );
    assert_eq!(error.report().unwrap().uncounted().len(), 1);
}

#[test]
fn flops_added_by_hand_follow_scopes_and_recompute() {
    let kernel =
        named("kernel", checkpoint(nn::func(|x| (add_flops("mine", Dtype::Fp8, Flops::new(10, 20, 0)), x.sin()).1)));
    let report = count(|| (backward(kernel.forward_t(&leaf(&[1]), true)), add_flops("other", Dtype::Fp32, 7)));
    assert_eq!(own_work(&report, 1), [("", 7, 0, 0), ("kernel", 10, 20, 10)]);
    assert_eq!(report.by_dtype()[&Dtype::Fp8].executed(), 40);
}
