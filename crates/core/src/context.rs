//! Where in autograd's work a thread is. The phase is decided here, and nowhere else.

use std::ops::Range;

use tch_flops_report::Phase;

/// Identifies an autograd node: each thread numbers the nodes that it makes.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NodeId {
    /// libtorch's number for the thread, from 1.
    pub thread: u64,
    /// The node's sequence number.
    pub number: u64,
}

impl NodeId {
    /// Whether the node adds to a leaf's `grad`. Autograd gives all such nodes the last number, to run them first.
    #[inline]
    pub(crate) fn accumulates_a_gradient(self) -> bool {
        self.number == u64::MAX
    }
}

/// Moves the numbers of one thread's nodes, so that the number `from` becomes `to`.
#[derive(Clone, Copy)]
pub(crate) struct Renumbering {
    pub thread: u64,
    pub from: u64,
    pub to: u64,
}

impl Renumbering {
    pub fn reversed(self) -> Self {
        Self { from: self.to, to: self.from, ..self }
    }

    /// The new number of a node that `thread` has made.
    #[inline]
    pub fn number(self, thread: u64, number: u64) -> u64 {
        if thread == self.thread { number.wrapping_sub(self.from).wrapping_add(self.to) } else { number }
    }

    #[inline]
    pub fn range(self, thread: u64, numbers: &Range<u64>) -> Range<u64> {
        self.number(thread, numbers.start)..self.number(thread, numbers.end)
    }

    #[inline]
    pub fn node(self, node: NodeId) -> NodeId {
        if node.accumulates_a_gradient() {
            node
        } else {
            NodeId { number: self.number(node.thread, node.number), ..node }
        }
    }

    #[inline]
    pub fn context(self, context: Context) -> Context {
        let Context { next_node: NodeId { thread, number }, running_node, .. } = context;
        let next_node = NodeId { thread, number: self.number(thread, number) };
        Context { next_node, running_node: running_node.map(|node| self.node(node)), ..context }
    }
}

/// What a thread is doing at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Context {
    /// The id that the thread's next node will get.
    pub next_node: NodeId,
    /// The node whose backward is running.
    pub running_node: Option<NodeId>,
    /// Whether a checkpointed segment is running again.
    pub is_recompute: bool,
    /// Whether this is the optimiser's own work, and not a backward that its step has started.
    pub is_optimizer: bool,
    /// Whether tensors have shapes and no values.
    pub is_dry_run: bool,
}

impl Context {
    /// A thread that is outside the autograd engine.
    pub fn forward(next_node: NodeId) -> Self {
        Self { next_node, running_node: None, is_recompute: false, is_optimizer: false, is_dry_run: false }
    }

    /// The phase of whatever the thread runs now.
    #[inline]
    pub fn phase(&self) -> Phase {
        match self.running_node {
            _ if self.is_optimizer => Phase::Optimizer,
            _ if self.is_recompute => Phase::Recompute,
            Some(_) => Phase::Backward,
            None => Phase::Forward,
        }
    }
}
