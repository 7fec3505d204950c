//! Where calls go, in one count.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use rstest::rstest;
use tch_flops_core::*;
use tch_flops_report::{Flops, ProblemKind, build};

use crate::support::{PRODUCT, Thread, own_products};

#[test]
fn backward_on_another_thread_goes_to_the_row_of_its_forward() {
    let mut main = Thread::plain();
    let [a, b] = ["a", "b"].map(|name| main.in_scope(name, |thread| thread.product(None)));
    let mut device = main.helper(2);
    std::thread::spawn(move || [b, a, a].map(|node| device.backward(node))).join().unwrap();
    assert_eq!(own_products(&main.report()), [("a", [1, 2, 0]), ("b", [1, 1, 0])]);
}

#[rstest]
#[case::in_a_scope("custom")]
#[case::at_the_root("")]
fn a_node_of_an_uncounted_operator_belongs_exactly_to_its_scopes(#[case] path: &str) {
    let mut main = Thread::plain();
    let node = if path.is_empty() { main.make_node() } else { main.in_scope(path, Thread::make_node) };
    main.in_scope("later", Thread::make_node);
    main.backward(node);
    let report = main.report();
    assert_eq!(
        (own_products(&report), report.get(path).unwrap().inferred()),
        (vec![(path, [0, 1, 0])], Flops::default())
    );
}

#[test]
fn a_recompute_needs_only_scopes_and_its_nodes_are_found_again() {
    let mut main = Thread::plain();
    let block = |thread: &mut Thread| [thread.product(None), thread.in_scope("mlp", |thread| thread.product(None))];
    let checkpoint = main.in_scope("h.0", |thread| (thread.make_node(), block(thread)).0);
    let mut device = main.helper(2);
    let again = device.running(checkpoint, |thread| thread.recompute("h.0", None, block));
    again.into_iter().for_each(|node| device.backward(node));
    let report = main.report();
    assert_eq!(own_products(&report), [("h.0", [1, 1, 1]), ("h.0.mlp", [1, 1, 1])]);
    assert_eq!((report.get("h.0.mlp").unwrap().calls(), report.problems()), (1, &[][..]));
}

#[test]
fn a_recompute_follows_the_guess_of_its_first_run() {
    let (mut main, log) = (Thread::start(Settings::default(), &["attn.qkv", "attn.o"]), Arc::<ReplayLog>::default());
    main.product(Some(0));
    main.count.begin_first_run(log.clone(), main.now);
    let scores = main.product(None);
    main.count.end_segment(main.now);
    main.product(Some(1));
    main.running(scores, |thread| thread.recompute("", Some(log), |thread| thread.product(None)));
    let report = main.report();
    assert_eq!(own_products(&report), [("attn", [1, 0, 1]), ("attn.qkv", [1, 0, 0]), ("attn.o", [1, 0, 0])]);
    assert_eq!(report.get("attn").unwrap().inferred(), Flops::new(PRODUCT, 0, PRODUCT));
}

#[test]
fn any_amount_of_work_can_wait_for_its_row_and_callbacks_hear_all_of_it() {
    let (mut settings, heard) = (Settings::default(), Arc::new(Mutex::new(Vec::new())));
    let paths = heard.clone();
    settings.add_callback(move |event| paths.lock().unwrap().push(event.path.clone()), build::caller());
    let mut main = Thread::start(settings, &["attn.qkv", "attn.o"]);
    main.product(Some(0));
    (0..20_000).for_each(|_| _ = main.product(None));
    main.product(Some(1));
    assert_eq!(own_products(&main.report())[0], ("attn", [20_000, 0, 0]));
    let heard = heard.lock().unwrap();
    assert_eq!((heard.len(), &*heard[1], &*heard[20_001 - 4096], &*heard[20_001]), (20_002, "", "attn", "attn.o"));
}

#[test]
fn a_backward_whose_forward_came_before_the_count_is_a_problem() {
    let mut main = Thread::plain();
    main.backward(NodeId { thread: 1, number: 99 });
    let report = main.report();
    assert_eq!(
        (own_products(&report), report.problems()[0].kind()),
        (vec![("", [0, 1, 0])], ProblemKind::ForwardNotCounted)
    );
}

#[test]
fn a_long_count_forgets_dead_graphs_and_keeps_live_ones() {
    struct Lifetime(Arc<AtomicBool>);
    impl NodeLifetime for Lifetime {
        fn is_alive(&self) -> bool {
            self.0.load(Relaxed)
        }
    }
    let (mut main, dead) = (Thread::plain(), Arc::new(AtomicBool::new(false)));
    let mut step = |name, is_alive: &Arc<AtomicBool>| {
        let node = main.in_scope(name, |thread| thread.product(None));
        if main.count.wants_node_lifetimes() {
            main.count.watch_node(node, Arc::new(Lifetime(is_alive.clone())));
        }
        node
    };
    let forgotten = (0..10_000).map(|_| step("busy", &dead)).collect::<Vec<_>>()[5_000];
    let held = step("held", &Arc::new(AtomicBool::new(true)));
    (0..50_000).for_each(|_| _ = step("busy", &dead));
    [held, forgotten].into_iter().for_each(|node| main.backward(node));
    let report = main.report();
    assert_eq!(own_products(&report), [("", [0, 1, 0]), ("busy", [60_000, 0, 0]), ("held", [1, 1, 0])]);
    assert_eq!(report.rows()[0].inferred().backward, PRODUCT);
    assert!(Arc::strong_count(&dead) < 1000, "dead nodes are still watched");
}

#[test]
fn threads_that_work_at_once_lose_nothing() {
    let mut main = Thread::plain();
    let (node, calls) = (main.in_scope("fc", |thread| thread.product(None)), AtomicUsize::new(0));
    std::thread::scope(|threads| {
        for mut helper in (2..6).map(|id| main.helper(id)) {
            let calls = &calls;
            threads.spawn(move || (0..10_000).for_each(|_| _ = (helper.backward(node), calls.fetch_add(1, Relaxed))));
        }
    });
    assert_eq!(own_products(&main.report()), [("fc", [1, calls.into_inner() as u128, 0])]);
}

#[test]
fn a_users_formula_replaces_the_built_in_one() {
    let mut settings = Settings::default();
    settings.add_formula("mm", |call| call.shape("mat2").unwrap()[1] as u128, build::caller());
    let mut main = Thread::start(settings, &[]);
    main.product(None);
    assert_eq!(main.report().total().forward, 4);
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(64) })]

    /// The oracle is a list of each product's path.
    #[test]
    fn backward_in_any_order_mirrors_forward(
        steps in prop::collection::vec((prop::collection::vec("[abc]", 0..4), any::<u32>()), 1..300),
    ) {
        let mut main = Thread::plain();
        let mut nodes = Vec::new();
        for (scopes, order) in &steps {
            scopes.iter().for_each(|name| main.count.open_scope(name, build::caller(), main.now));
            nodes.push((*order, main.product(None)));
            scopes.iter().for_each(|_| main.count.close_scope(main.now));
        }
        nodes.sort_by_key(|&(order, _)| order);
        nodes.into_iter().for_each(|(_, node)| main.backward(node));
        let report = main.report();
        for (path, products) in own_products(&report) {
            let expected = steps.iter().filter(|(scopes, _)| scopes.join(".") == path).count() as u128;
            prop_assert_eq!(products, [expected, expected, 0]);
        }
        prop_assert_eq!(report.total().model(), 2 * PRODUCT * steps.len() as u128);
    }
}
