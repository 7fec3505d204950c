//! A step that is like the last one in all but one thing has its own figures.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rstest::rstest;
use tch::{Kind, Tensor};
use tch_flops::{Dtype, FlopCounter, Report};

use crate::support::*;

/// All start at one line, as the counts of a loop do.
fn in_a_loop<T>(counter: &FlopCounter, steps: &[T], step: impl Fn(&T) -> Tensor) -> Vec<Report> {
    steps.iter().map(|one| counter.count(|| step(one)).unwrap().1).collect()
}

fn forward_flops(reports: &[Report]) -> Vec<u128> {
    reports.iter().map(|report| report.total().forward).collect()
}

#[rstest]
#[case::matrices(&[])]
#[case::batches(&[5])]
fn another_size_has_another_price(#[case] batch: &[i64]) {
    let sizes = [[2, 3, 4], [2, 3, 4], [3, 3, 4], [3, 4, 4], [3, 4, 5], [2, 3, 4]];
    let operand = |rows, columns| ones(&[batch, &[rows, columns]].concat());
    let reports = in_a_loop(&FlopCounter::new(), &sizes, |&[m, k, n]| operand(m, k).matmul(&operand(k, n)));
    assert_eq!(forward_flops(&reports), sizes.map(|sizes| 2 * sizes.iter().chain(batch).product::<i64>() as u128));
}

#[test]
fn another_dtype_is_reported_so() {
    let square = |&kind: &Kind| ones(&[4, 4]).to_kind(kind);
    let kinds = [Kind::Double, Kind::Double, Kind::BFloat16];
    let reports = in_a_loop(&FlopCounter::new(), &kinds, |kind| square(kind).mm(&square(kind)));
    let dtypes: Vec<_> = reports.iter().map(|report| report.rows()[0].operators()[0].dtype()).collect();
    assert_eq!(dtypes, [Dtype::Fp64, Dtype::Fp64, Dtype::Bf16]);
}

#[test]
fn the_users_formula_is_asked_in_every_step() {
    let price = AtomicU64::new(1);
    let counter = FlopCounter::new().with_formula("mm", move |_| price.fetch_add(1, Ordering::Relaxed).into());
    assert_eq!(forward_flops(&in_a_loop(&counter, &[(); 3], |()| ones(&[2, 2]).mm(&ones(&[2, 2])))), [1, 2, 3]);
}

#[test]
fn a_callback_hears_of_a_step_that_another_counter_has_seen() {
    let calls = Arc::new(AtomicU64::new(0));
    let heard = calls.clone();
    let listening = FlopCounter::new().on_operator(move |_| _ = heard.fetch_add(1, Ordering::Relaxed));
    for counter in [FlopCounter::new(), listening] {
        in_a_loop(&counter, &[(); 2], |()| ones(&[2, 2]).mm(&ones(&[2, 2])));
    }
    assert_eq!(calls.load(Ordering::Relaxed), 2);
}

#[test]
fn another_size_takes_other_memory() {
    let (counter, sizes) = (FlopCounter::new().with_memory(), [100, 100, 300]);
    let inputs = sizes.map(|size| ones(&[size]));
    let reports = in_a_loop(&counter, &inputs, Tensor::tanh);
    let growth: Vec<_> = reports.iter().map(|report| report.memory().unwrap().growth_bytes()).collect();
    assert_eq!(growth, sizes.map(|size| size as u64 * inputs[0].kind().elt_size_in_bytes() as u64));
}
