//! What a thread puts in its buffer. An event borrows nothing, so it can be placed and summed later.

use std::borrow::Cow;
use std::sync::Arc;

use smol_str::SmolStr;
use tch_flops_report::{Dtype, Flops, Location, Parameters};

use crate::context::NodeId;
use crate::measure::{BufferedCall, ModuleEvent, StorageChange};
use crate::place::{CallOrigin, NodeLifetime, ReplayLog};
use crate::weight_names::SignOfUse;

/// Each `now` is the id that the thread's next autograd node would have got.
pub(crate) enum Event {
    Plain(PlainEvent),
    Measured(BufferedCall),
    StorageChanged(StorageChange),
    FirstRunBegan {
        log: Arc<ReplayLog>,
        now: NodeId,
    },
    /// `scopes` is the path that was open when the segment first ran.
    RecomputeBegan {
        scopes: SmolStr,
        log: Option<Arc<ReplayLog>>,
        now: NodeId,
        running_node: Option<NodeId>,
    },
    /// A recompute has left out a counted call of its first run.
    CallSkipped {
        operator: Arc<str>,
        now: NodeId,
    },
    /// The thread's latest first run or recompute is over.
    SegmentEnded {
        now: NodeId,
    },
    NodeWatched {
        node: NodeId,
        lifetime: Arc<dyn NodeLifetime>,
    },
    Module {
        event: ModuleEvent,
        thread: u64,
    },
}

/// An event that holds all that it means, so that a later count can repeat it.
#[derive(Clone, PartialEq)]
pub(crate) enum PlainEvent {
    Call(PricedCall),
    ScopeOpened {
        name: SmolStr,
        at: Location,
        now: NodeId,
    },
    /// `inner_scopes` are the scopes inside it that are still open.
    ScopeClosed {
        inner_scopes: usize,
        now: NodeId,
    },
    UsedAsEmbedding {
        weight: u32,
    },
    WeightsUsed(SignOfUse),
    /// `set` is the same for the same weights in every report.
    ModuleParameters {
        path: Arc<str>,
        parameters: Parameters,
        set: u64,
    },
}

impl From<PlainEvent> for Event {
    fn from(event: PlainEvent) -> Self {
        Self::Plain(event)
    }
}

impl PlainEvent {
    /// Moves the numbers of one thread's nodes, so that the number `from` becomes `to`.
    #[inline]
    pub fn renumber(&mut self, thread: u64, from: u64, to: u64) {
        let moved = |number: u64| number.wrapping_sub(from).wrapping_add(to);
        let renumber = |node: &mut NodeId| {
            if node.thread == thread && !node.accumulates_a_gradient() {
                node.number = moved(node.number);
            }
        };
        match self {
            Self::Call(PricedCall { origin, .. }) => {
                origin.running_node.iter_mut().for_each(renumber);
                if let Some(nodes) = origin.nodes.as_mut().filter(|_| origin.thread == thread) {
                    *nodes = moved(nodes.start)..moved(nodes.end);
                }
            }
            Self::ScopeOpened { now, .. } | Self::ScopeClosed { now, .. } => renumber(now),
            Self::UsedAsEmbedding { .. } | Self::WeightsUsed(_) | Self::ModuleParameters { .. } => {}
        }
    }
}

#[derive(Clone, PartialEq)]
pub(crate) struct PricedCall {
    /// Borrowed from the dispatcher's operators, and owned for work that the user added.
    pub operator: Cow<'static, Arc<str>>,
    pub dtype: Dtype,
    /// `None` if it is uncounted.
    pub flops: Option<Flops>,
    pub origin: CallOrigin,
    /// Boxed, since most calls have none.
    pub details: Option<Box<CallDetails>>,
}

/// What only errors and callbacks need.
#[derive(Clone, PartialEq)]
pub(crate) struct CallDetails {
    /// Where the user gave its formula or its FLOPs.
    pub priced_at: Option<Location>,
    pub input_shapes: Vec<Vec<i64>>,
    pub output_shapes: Vec<Vec<i64>>,
}
