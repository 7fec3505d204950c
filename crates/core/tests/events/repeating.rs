//! A count that repeats its thread's last one takes that one's report, and no other count does.

use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use rstest::rstest;
use tch_flops_core::*;
use tch_flops_report::{Causal, Report, build};

use crate::support::{Thread, names_of, own_products};

const LAYERS: [&str; 3] = ["a.x", "a.y", "b"];

fn are_shared(one: &Report, other: &Report) -> bool {
    std::ptr::eq(one.rows(), other.rows())
}

fn train(mut main: Thread, layers: usize) -> Thread {
    let nodes: Vec<_> = (0..layers).map(|_| main.in_scope("fc", |thread| thread.product(None))).collect();
    nodes.into_iter().for_each(|node| main.backward(node));
    main
}

#[rstest]
#[case::short(2, true)]
#[case::longer_than_a_buffer(200, true)]
#[case::too_long_to_keep(2100, false)]
fn a_step_with_other_node_numbers_is_still_the_same(#[case] layers: usize, #[case] is_kept: bool) {
    let [first, second] =
        [0, 5000].map(|node| train(Thread::start_at(node, Settings::default(), None), layers).report());
    assert_eq!(own_products(&second), [("fc", [layers as u128, layers as u128, 0])]);
    assert_eq!(are_shared(&first, &second), is_kept);
}

#[test]
fn the_same_events_with_other_names_have_other_rows() {
    for name in ["old", "new"] {
        let mut main = Thread::start(Settings::default(), &[name]);
        main.product(Some(0));
        assert_eq!(own_products(&main.report()), [(name, [1, 0, 0])]);
    }
}

#[test]
fn a_weight_that_was_frozen_in_between_is_reported_so() {
    let names = names_of(&["fc"]);
    for is_trainable in [true, false] {
        let mut main = Thread::start_at(0, Settings::default(), names.clone());
        main.product(Some(0));
        let report = main.count.finish(&[build::parameters(12, is_trainable)]).unwrap();
        assert_eq!(report.rows()[0].parameters().frozen, if is_trainable { 0 } else { 12 });
    }
}

#[test]
fn an_overflow_fails_every_count_that_has_it() {
    for _ in 0..2 {
        let main = Thread::plain();
        main.count.add_flops("huge", tch_flops_report::Dtype::Fp32, u128::MAX.into(), build::caller(), main.now);
        assert!(main.count.finish(&[]).is_err());
    }
}

#[derive(Clone, Debug)]
enum Action {
    Open(String),
    Close,
    Product(Option<u32>),
    UncountedNode,
    /// Of the node that is so far before the next one, on this thread or on a device's.
    Backward(u64, bool),
    Accumulate,
    Parameters(String, u64),
    Ask,
}

fn action() -> impl Strategy<Value = Action> {
    prop_oneof![
        4 => "[ab]?".prop_map(Action::Open),
        4 => Just(Action::Close),
        8 => prop::option::of(0..LAYERS.len() as u32).prop_map(Action::Product),
        4 => Just(Action::UncountedNode),
        8 => (1..9u64, any::<bool>()).prop_map(|(back, is_on_device)| Action::Backward(back, is_on_device)),
        1 => Just(Action::Accumulate),
        1 => ("[ab]", 1..3u64).prop_map(|(path, elements)| Action::Parameters(path, elements)),
    ]
}

fn play(actions: &[Action], first_node: u64, causal: Causal, names: Option<Arc<WeightNames>>) -> Report {
    let (mut settings, has_names) = (Settings::default(), names.is_some());
    settings.set_causal(causal);
    let mut main = Thread::start_at(first_node, settings, names);
    for action in actions {
        let next = main.now.next_node;
        match action {
            Action::Open(name) => main.count.open_scope(name, build::caller(), main.now),
            Action::Close => main.count.close_scope(main.now),
            Action::Product(weight) => _ = main.product(weight.filter(|_| has_names)),
            Action::UncountedNode => _ = main.make_node(),
            Action::Backward(back, false) => main.backward(NodeId { number: next.number - back, ..next }),
            Action::Backward(back, true) => main.helper(2).backward(NodeId { number: next.number - back, ..next }),
            Action::Accumulate => main.backward(NodeId { number: u64::MAX, ..next }),
            Action::Parameters(path, size) => {
                main.count.add_parameters(&path.as_str().into(), build::parameters(*size, true), 0);
            }
            Action::Ask => drop(main.count.report_so_far()),
        }
    }
    main.report()
}

/// How a step differs from the one before it.
#[derive(Clone, Debug)]
enum Change {
    None,
    Replace(prop::sample::Index, Action),
    Insert(prop::sample::Index, Action),
    Cut(prop::sample::Index),
    Causal,
}

fn change() -> impl Strategy<Value = Change> {
    prop_oneof![
        3 => Just(Change::None),
        3 => (any::<prop::sample::Index>(), action()).prop_map(|(at, new)| Change::Replace(at, new)),
        2 => (any::<prop::sample::Index>(), action()).prop_map(|(at, new)| Change::Insert(at, new)),
        1 => any::<prop::sample::Index>().prop_map(|at| Change::Insert(at, Action::Ask)),
        1 => any::<prop::sample::Index>().prop_map(Change::Cut),
        1 => Just(Change::Causal),
    ]
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(128) })]

    /// The oracle is a new thread, which has no last count.
    #[test]
    fn no_report_depends_on_the_counts_before_it(
        mut actions in prop::collection::vec(action(), 1..300),
        changes in prop::collection::vec((change(), 10..1000u64), 2..8),
        has_names: bool,
    ) {
        let (names, mut causal) = (names_of(if has_names { &LAYERS } else { &[] }), Causal::Full);
        for (change, first_node) in changes {
            let length = actions.len();
            match change {
                Change::None => {}
                Change::Replace(at, new) => actions[at.index(length)] = new,
                Change::Insert(at, new) => actions.insert(at.index(length + 1), new),
                Change::Cut(at) => actions.truncate(at.index(length) + 1),
                Change::Causal => causal = if causal == Causal::Full { Causal::Unmasked } else { Causal::Full },
            }
            let step = || play(&actions, first_node, causal, names.clone());
            prop_assert_eq!(step(), std::thread::scope(|threads| threads.spawn(step).join().unwrap()));
        }
    }
}
