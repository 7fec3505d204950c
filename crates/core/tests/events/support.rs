//! Stands in for a front end.

use std::sync::{Arc, LazyLock};

use tch_flops_core::*;
use tch_flops_report::{Dtype, Flops, Report, build};

static MM: LazyLock<&Operator> = LazyLock::new(|| Operator::leak(Schema::new("aten::mm", "", ["self", "mat2"])));
/// 2x3 by 3x4.
pub const PRODUCT: u128 = 2 * 2 * 3 * 4;

/// Plays one of libtorch's threads.
pub struct Thread {
    pub count: Arc<Count>,
    pub now: Context,
}

impl Thread {
    pub fn start(settings: Settings, weights: &[&str]) -> Self {
        Self::start_at(100, settings, names_of(weights))
    }

    pub fn start_at(first_node: u64, settings: Settings, names: Option<Arc<WeightNames>>) -> Self {
        let now = Context::forward(NodeId { thread: 1, number: first_node });
        Self { count: Arc::new(Count::new(settings.into(), names, now, build::caller())), now }
    }

    pub fn plain() -> Self {
        Self::start(Settings::default(), &[])
    }

    pub fn helper(&self, thread: u64) -> Self {
        Self { count: self.count.clone(), now: Context::forward(NodeId { thread, number: 0 }) }
    }

    /// An operator that is not counted.
    pub fn make_node(&mut self) -> NodeId {
        let node = self.now.next_node;
        self.now.next_node.number += 1;
        node
    }

    pub fn record(&self, weight: Option<u32>, nodes: std::ops::Range<u64>) {
        let arguments = [Value::dense(&[2, 3], Dtype::Fp32), Value::dense(&[3, 4], Dtype::Fp32)];
        let weights = UsedWeights { operand: weight.map(tch_flops_core::WeightOrigin::itself), bias: None };
        self.count.record_call(ObservedCall { nodes, weights, ..ObservedCall::new(&MM, &arguments, &[], self.now) });
    }

    pub fn product(&mut self, weight: Option<u32>) -> NodeId {
        let node = self.make_node();
        self.record(weight, node.number..node.number + 1);
        node
    }

    pub fn in_scope<T>(&mut self, name: &str, work: impl FnOnce(&mut Self) -> T) -> T {
        self.count.open_scope(name, build::caller(), self.now);
        let result = work(self);
        self.count.close_scope(self.now);
        result
    }

    pub fn running<T>(&mut self, node: NodeId, work: impl FnOnce(&mut Self) -> T) -> T {
        let outer = self.now.running_node.replace(node);
        let result = work(self);
        self.now.running_node = outer;
        result
    }

    /// One product in the backward of `node`.
    pub fn backward(&mut self, node: NodeId) {
        self.running(node, |thread| thread.record(None, thread.now.next_node.number..thread.now.next_node.number));
    }

    pub fn recompute<T>(&mut self, scopes: &str, log: Option<Arc<ReplayLog>>, work: impl FnOnce(&mut Self) -> T) -> T {
        self.now.is_recompute = true;
        self.count.begin_recompute(scopes, log, self.now);
        let result = work(self);
        self.count.end_segment(self.now);
        self.now.is_recompute = false;
        result
    }

    pub fn report(&self) -> Report {
        self.count.finish(&[]).unwrap()
    }
}

/// Each row's own products in forward, backward and recompute.
pub fn own_products(report: &Report) -> Vec<(&str, [u128; 3])> {
    let rows = report.rows().iter().filter(|row| row.own() != Flops::default());
    rows.map(|row| {
        (row.path(), [row.own().forward, row.own().backward, row.own().recompute].map(|flops| flops / PRODUCT))
    })
    .collect()
}

pub fn names_of(layers: &[&str]) -> Option<Arc<WeightNames>> {
    let weight = |name: &&str| (format!("{name}.weight"), vec![3, 4], ParameterRule::Always, ());
    let source = Arc::new(NameSource::new(None, layers.iter().map(weight), build::caller()));
    let sources = if layers.is_empty() { vec![] } else { vec![source] };
    WeightNames::join(&sources, |()| None).unwrap().map(|(names, _)| Arc::new(names))
}
