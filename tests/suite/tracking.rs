//! The tracker and the per-operator callback.

use std::sync::{Arc, Mutex};

use tch::nn::{self, ModuleT};
use tch_flops::{FlopCounter, Flops, ModuleTracker, OperatorEvent, Phase, checkpoint, named, scope};

use crate::support::*;

#[test]
fn a_callback_hears_each_operator_in_order_with_its_final_row() {
    let (vs, events) = (store(), Arc::new(Mutex::new(Vec::<OperatorEvent>::new())));
    let block =
        checkpoint(nn::seq().add(layer(&vs, "attn.qkv")).add_fn(|x| x.mm(&ones(&[16, 16]))).add(layer(&vs, "attn.o")));
    let (heard, asker) = (events.clone(), ModuleTracker::new());
    let tracker = ModuleTracker::new().with_names(&vs).on_operator(move |event| {
        let position = asker.position();
        assert_eq!((&position.path, position.phase), (&event.path, event.phase));
        drop(ones(&[2, 2]).mm(&ones(&[2, 2])));
        heard.lock().unwrap().push(event.clone());
    });
    let guard = tracker.start().unwrap();
    backward(block.forward_t(&ones(&[4, 16]), true));
    guard.finish().unwrap();

    let events = events.lock().unwrap();
    let forward = ["addmm attn.qkv", "mm attn", "addmm attn.o"];
    let expected = [
        ("forward", &forward[..]),
        ("recompute", &forward),
        ("backward", &["mm attn.o", "mm attn.o", "mm attn", "mm attn.qkv"]),
    ];
    assert_eq!(
        events.iter().map(|event| format!("{} {} {}", event.phase, event.operator, event.path)).collect::<Vec<_>>(),
        expected
            .iter()
            .flat_map(|(phase, calls)| calls.iter().map(move |call| format!("{phase} aten::{call}")))
            .collect::<Vec<_>>()
    );
    assert_eq!(
        (&events[0].input_shapes, &events[0].output_shapes),
        (&vec![vec![16], vec![4, 16], vec![16, 16]], &vec![vec![4, 16]])
    );
    assert_eq!(
        events.iter().filter_map(|event| event.flops).sum::<Flops>(),
        Flops::new(3 * LAYER, 4 * LAYER, 3 * LAYER)
    );
}

#[test]
fn code_that_runs_in_backward_is_told_the_module_whose_gradient_it_is() {
    struct Probe(ModuleTracker, Arc<Mutex<Option<tch_flops::Position>>>);
    impl Drop for Probe {
        fn drop(&mut self) {
            *self.1.lock().unwrap() = Some(self.0.position());
        }
    }
    let (tracker, seen) = (ModuleTracker::new(), Arc::default());
    let _guard = tracker.start().unwrap();
    let probe = checkpoint(Probe(tracker.clone(), Arc::clone(&seen)));
    let output =
        named("h.0", probe).with(|probe| probe.run(&[&leaf(&[1])], |_, inputs| vec![inputs[0].sin()])).remove(0);
    let _elsewhere = scope("elsewhere");
    output.backward();
    assert_eq!(
        seen.lock().unwrap().take().map(|position| (position.path, position.phase)),
        Some(("h.0".into(), Phase::Backward))
    );
}

#[test]
fn a_callback_that_panics_fails_finish_and_not_the_step() {
    let counter = FlopCounter::new().on_operator(|_| panic!("oops"));
    let error = counter.count(|| ones(&[4, 16]).mm(&ones(&[16, 16]))).unwrap_err();
    assert_eq!(
        unlined(&error),
        "the callback at tests/suite/tracking.rs:N panicked on `aten::mm`, so it may have missed work; the counts are whole. It said: oops"
    );
    assert_eq!(error.report().unwrap().total().forward, LAYER);
}

#[test]
fn a_callback_that_panics_inside_no_grad_leaves_gradients_on() {
    let guard = ModuleTracker::new().on_operator(|_| tch::no_grad(|| panic!("mine"))).start().unwrap();
    drop(ones(&[2, 2]).mm(&ones(&[2, 2])));
    assert!(guard.finish().is_err() && leaf(&[1]).sin().requires_grad());
}
