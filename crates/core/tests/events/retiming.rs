//! A measured count that repeats its thread's last one has that one's rows and memory, and its own times.

use std::sync::LazyLock;

use rstest::rstest;
use tch_flops_core::*;
use tch_flops_report::{Report, Seconds};

use crate::support::Thread;

static CPU: LazyLock<DeviceName> = LazyLock::new(|| DeviceName("cpu".into()));
static GELU: LazyLock<&AnyOperator> = LazyLock::new(|| AnyOperator::leak("aten::gelu", false, false));
static VIEW: LazyLock<&AnyOperator> = LazyLock::new(|| AnyOperator::leak("aten::view", true, false));

const LAYERS: u32 = 100;
const BYTES: u64 = 64;

/// A call that reads one storage and returns another.
fn measure(main: &Thread, operator: &'static AnyOperator, storages: [StorageId; 2], bytes: u64, nanoseconds: u64) {
    let used = |storage, storage_bytes, access| TensorUse {
        storage,
        storage_bytes,
        bytes: storage_bytes,
        device: &CPU,
        access,
        is_trainable_leaf: false,
        weight: None,
    };
    let is_forward = main.now.running_node.is_none();
    main.count.record_measured(&MeasuredCall {
        operator,
        context: main.now,
        first_node: main.now.next_node.number - u64::from(is_forward),
        duration: &Duration::OnHost(nanoseconds),
        tensors: &[used(storages[0], BYTES, Access::ReadFirst), used(storages[1], bytes, Access::Returned)],
        is_grad_enabled: is_forward,
    });
}

/// Each layer's view takes one `tick`, its forward 10 and its backward 100. The last gradient has `last_bytes`.
fn step(first_node: u64, tick: u64, last_bytes: u64) -> Report {
    let mut settings = Settings::default();
    (settings.time, settings.memory) = (true, true);
    let mut main = Thread::start_at(first_node, settings, None);
    let mut forward = |layer: u32| {
        main.in_scope(["net.even", "net.odd"][layer as usize % 2], |main| {
            main.make_node();
            measure(main, &VIEW, [layer, layer], BYTES, tick);
            let node = main.make_node();
            measure(main, &GELU, [layer, layer + 1], BYTES, 10 * tick);
            (layer, node)
        })
    };
    let nodes: Vec<_> = (0..LAYERS).map(&mut forward).collect();
    for (layer, node) in nodes.into_iter().rev() {
        let bytes = if layer == 0 { last_bytes } else { BYTES };
        main.running(node, |main| measure(main, &GELU, [layer, LAYERS + 1 + layer], bytes, 100 * tick));
        main.count.record_storage_changes(&[StorageChange { storage: layer + 1, bytes: None }]);
    }
    main.report()
}

fn nanoseconds(seconds: Option<Seconds>) -> Option<[u64; 2]> {
    seconds.map(|seconds| [seconds.forward, seconds.backward].map(|seconds| (seconds * 1e9).round() as u64))
}

#[rstest]
#[case::the_same(BYTES)]
#[case::different_only_at_its_end(1000 * BYTES)]
fn each_step_has_its_own_times(#[case] later_last_bytes: u64) {
    let steps = [(1000, 1, BYTES), (2000, 7, later_last_bytes), (3000, 3, later_last_bytes)];
    let reports = steps.map(|(first_node, tick, last_bytes)| step(first_node, tick, last_bytes));
    for (report, (first_node, tick, last_bytes)) in reports.iter().zip(steps) {
        let of_layers = |layers: u32| Some([11, 100].map(|ticks| ticks * tick * u64::from(layers)));
        let of_row = |path| nanoseconds(report.get(path).unwrap().seconds());
        assert_eq!(["", "net", "net.odd"].map(of_row), [LAYERS, LAYERS, LAYERS / 2].map(of_layers));
        assert_eq!(report.memory().unwrap().growth_bytes(), (u64::from(LAYERS) * BYTES) + last_bytes);

        // A new thread has no last count. Memory holds the trace that a plan is made from, which has times too.
        let alone = std::thread::spawn(move || step(first_node, tick, last_bytes)).join().unwrap();
        assert_eq!((report.rows(), report.memory()), (alone.rows(), alone.memory()));
    }
}

#[test]
fn a_repeated_step_is_not_summed_again() {
    let [first, second] = [1000, 2000].map(|first_node| step(first_node, 1, BYTES));
    assert!(std::ptr::eq(first.rows()[1].path(), second.rows()[1].path()), "each count has spelled the path anew");
}
