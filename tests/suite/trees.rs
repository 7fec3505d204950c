//! Random module trees: rows add up, and checkpointing changes no gradient and no model FLOP.

use proptest::prelude::*;
use tch::nn::ModuleT;
use tch::{Tensor, nn};
use tch_flops::{Report, checkpoint, named};

use crate::support::*;

const LAYERS: [&str; 4] = ["a.0", "a.1", "b", "frozen"];

#[derive(Clone, Debug)]
enum Node {
    Layer(usize),
    Weightless,
    Idle,
    Sequence(Vec<Node>),
    Branches(Vec<Node>),
    Named(&'static str, Box<Node>),
    Checkpoint(Box<Node>),
    /// A segment that returns nothing.
    Discarded(Box<Node>),
}

fn tree() -> impl Strategy<Value = Node> {
    let leaf =
        prop_oneof![4 => (0..LAYERS.len()).prop_map(Node::Layer), 2 => Just(Node::Weightless), 1 => Just(Node::Idle)];
    leaf.prop_recursive(5, 40, 4, |node| {
        let (boxed, list) = (node.clone().prop_map(Box::new), prop::collection::vec(node, 1..5));
        prop_oneof![
            3 => list.clone().prop_map(Node::Sequence),
            2 => list.prop_map(Node::Branches),
            2 => (prop::sample::select(vec!["a", "b", "0", "x.y"]), boxed.clone()).prop_map(|(name, node)| Node::Named(name, node)),
            3 => boxed.clone().prop_map(Node::Checkpoint),
            1 => boxed.prop_map(Node::Discarded),
        ]
    })
}

impl Node {
    fn build(&self, layers: &[nn::Linear], checkpoints: bool) -> nn::SequentialT {
        let (all, build) = (nn::seq_t(), |node: &Node| node.build(layers, checkpoints));
        match self {
            Node::Layer(index) => {
                let nn::Linear { ws, bs } = &layers[*index];
                all.add(nn::Linear { ws: ws.shallow_clone(), bs: bs.as_ref().map(Tensor::shallow_clone) })
                    .add_fn(Tensor::tanh)
            }
            Node::Weightless => all.add_fn(|x| x.mm(&wave(&[16, 16], 3.)) / 4.),
            Node::Idle => all,
            Node::Sequence(nodes) => nodes.iter().map(build).fold(all, nn::SequentialT::add),
            Node::Branches(nodes) => {
                let branches: Vec<_> = nodes.iter().map(build).collect();
                all.add_fn(move |x| {
                    branches.iter().fold(x.shallow_clone(), |sum, branch| sum + branch.forward_t(x, true))
                })
            }
            Node::Named(name, node) => all.add(named(*name, build(node))),
            Node::Checkpoint(node) if checkpoints => all.add(checkpoint(build(node))),
            Node::Checkpoint(node) => build(node),
            Node::Discarded(node) => {
                let layer = models::Layer::new(build(node), checkpoints);
                let discard = |module: &nn::SequentialT, x: &[Tensor]| (module.forward_t(&x[0], true), Vec::new()).1;
                all.add_fn(move |x| {
                    let _ = match &layer {
                        models::Layer::Plain(module) => discard(module, &[x.shallow_clone()]),
                        models::Layer::Checkpointed(module) => module.run(&[x], discard),
                    };
                    x.shallow_clone()
                })
            }
        }
    }

    fn products(&self) -> u128 {
        match self {
            Node::Layer(_) | Node::Weightless => 1,
            Node::Idle => 0,
            Node::Sequence(nodes) | Node::Branches(nodes) => nodes.iter().map(Node::products).sum(),
            Node::Named(_, node) | Node::Checkpoint(node) | Node::Discarded(node) => node.products(),
        }
    }

    fn step(&self, input_needs_gradient: bool, checkpoints: bool) -> (Vec<Vec<u64>>, Report) {
        let vs = store();
        let layers = LAYERS.map(|path| layer(&vs, path));
        let _ = (layers[3].ws.set_requires_grad(false), layers[3].bs.as_ref().unwrap().set_requires_grad(false));
        let (x, gain) = (vs.root().var_copy("x", &wave(&[4, 16], 0.)), vs.root().ones("gain", &[1]));
        let model = self.build(&layers, checkpoints);
        let input = if input_needs_gradient { &x * 1. } else { x.detach() };
        let report = count_named(&vs, || backward(model.forward_t(&input, true).square() * gain));
        (take_gradients(&vs), report)
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn any_tree_adds_up_and_survives_checkpointing(tree in tree(), input_needs_gradient: bool) {
        let ((plain, plain_report), (gradients, report)) = (tree.step(input_needs_gradient, false), tree.step(input_needs_gradient, true));
        prop_assert_eq!(plain_report.total().forward, tree.products() * LAYER);
        prop_assert_eq!(gradients, plain);
        prop_assert_eq!(model_flops_by_row(&report), model_flops_by_row(&plain_report));
        prop_assert!(report.rows().iter().all(|row| row.own().recompute == 0 || row.own().forward > 0));
        for report in [plain_report, report] {
            assert_rows_add_up(&report);
            prop_assert_eq!(report.rows()[0].parameters().total(), 4 * 16 * 17 + 4 * 16 + 1);
            prop_assert_eq!(Report::from_json(&report.to_json()).unwrap(), report);
        }
    }
}
