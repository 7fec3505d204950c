//! What a thread puts in its buffer. An event borrows nothing, so it can be placed and summed later.

use std::sync::Arc;

use smallvec::SmallVec;
use smol_str::SmolStr;
use tch_flops_report::{Location, Parameters};

use crate::context::{NodeId, Renumbering};
use crate::measure::{BufferedCall, ModuleEvent, StorageChange, StorageNames};
use crate::place::{CallOrigin, NodeLifetime, ReplayLog};
use crate::price::PackedPrice;
use crate::repeat::Fingerprint;
use crate::weight_names::SignOfUse;

/// As many as fit in the room of a measured call.
const FEW_CHANGES: usize = 6;

pub(crate) struct BufferedEvent {
    pub event: Event,
    /// `None` unless the event is plain.
    pub fingerprint: Option<Fingerprint>,
}

/// Each `now` is the id that the thread's next autograd node would have got.
pub(crate) enum Event {
    Plain(PlainEvent),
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
}

/// An event that holds all that it means, so that a later count can repeat it.
#[derive(Clone)]
pub(crate) enum PlainEvent {
    Call(PricedCall),
    Measured(BufferedCall),
    StoragesChanged(SmallVec<[StorageChange; FEW_CHANGES]>),
    StoragesNamed(StorageNames),
    Module {
        event: ModuleEvent,
        thread: u64,
    },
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

impl PlainEvent {
    #[inline]
    pub fn renumber(&mut self, renumbering: Renumbering) {
        match self {
            Self::Call(PricedCall { origin, .. }) => *origin = origin.renumbered(renumbering),
            Self::Measured(call) => call.renumber(renumbering),
            Self::ScopeOpened { now, .. } | Self::ScopeClosed { now, .. } => *now = renumbering.node(*now),
            Self::StoragesChanged(_)
            | Self::StoragesNamed(_)
            | Self::Module { .. }
            | Self::UsedAsEmbedding { .. }
            | Self::WeightsUsed(_)
            | Self::ModuleParameters { .. } => {}
        }
    }

    #[inline]
    pub fn measured_call(&self) -> Option<&BufferedCall> {
        if let Self::Measured(call) = self { Some(call) } else { None }
    }
}

#[derive(Clone)]
pub(crate) struct PricedCall {
    pub origin: CallOrigin,
    pub price: PackedPrice,
}
