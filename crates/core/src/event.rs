//! What a thread puts in its buffer. An event borrows nothing, so it can be placed and summed later.

use std::borrow::Cow;
use std::sync::Arc;

use smallvec::SmallVec;
use smol_str::SmolStr;
use tch_flops_report::{Dtype, Flops, Location, Parameters, Phase, build};

use crate::call::Part;
use crate::context::{NodeId, Renumbering};
use crate::measure::{BufferedCall, ModuleEvent, StorageChange, StorageNames};
use crate::observed::Operator;
use crate::place::{CallOrigin, NodeLifetime, ReplayLog};
use crate::weight_names::SignOfUse;

/// As many as fit in the room of a measured call.
const FEW_CHANGES: usize = 6;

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
#[derive(Clone, PartialEq)]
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

impl From<PlainEvent> for Event {
    fn from(event: PlainEvent) -> Self {
        Self::Plain(event)
    }
}

impl PlainEvent {
    #[inline]
    pub fn renumber(&mut self, renumbering: Renumbering) {
        match self {
            Self::Call(PricedCall { origin, .. }) => {
                origin.running_node.iter_mut().for_each(|node| renumbering.apply(node));
                let numbers = origin.nodes.iter_mut().flat_map(|nodes| [&mut nodes.start, &mut nodes.end]);
                numbers.for_each(|number| renumbering.apply_to_number(origin.thread, number));
            }
            Self::Measured(call) => call.renumber(renumbering),
            Self::ScopeOpened { now, .. } | Self::ScopeClosed { now, .. } => renumbering.apply(now),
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

#[derive(Clone, PartialEq)]
pub(crate) struct PricedCall {
    pub origin: CallOrigin,
    pub price: PackedPrice,
}

/// What a call is charged.
#[derive(Clone, PartialEq)]
pub(crate) struct Price {
    /// Borrowed from the dispatcher's operators, and owned for work that the user added.
    pub operator: Cow<'static, Arc<str>>,
    pub dtype: Dtype,
    /// `None` if it is uncounted.
    pub flops: Option<Flops>,
    pub part: Part,
    pub details: Option<Box<CallDetails>>,
}

/// A [`Price`] in a fifth of the room, since large events push a small step's tensors out of the CPU's caches.
#[derive(Clone, PartialEq)]
pub(crate) enum PackedPrice {
    /// Of a call that stands alone, has no details, and whose FLOPs are all of its own phase.
    Usual {
        operator: &'static Operator,
        dtype: Dtype,
        flops: u64,
    },
    Other(Box<Price>),
}

impl PackedPrice {
    /// It can be unpacked only once.
    #[inline]
    pub fn unpack(&mut self, phase: Phase) -> Price {
        match self {
            &mut Self::Usual { operator, dtype, flops } => {
                let (operator, flops) = (Cow::Borrowed(&operator.schema.name), build::flops_in(phase, flops.into()));
                Price { operator, dtype, flops: Some(flops), part: Part::Whole, details: None }
            }
            Self::Other(price) => Price { operator: price.operator.clone(), details: price.details.take(), ..**price },
        }
    }
}

/// What only errors and callbacks need.
#[derive(Clone, PartialEq)]
pub(crate) struct CallDetails {
    /// Where the user gave its formula or its FLOPs.
    pub priced_at: Option<Location>,
    pub input_shapes: Vec<Vec<i64>>,
    pub output_shapes: Vec<Vec<i64>>,
}
