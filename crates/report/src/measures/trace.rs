//! What a count records of a step, so that a plan can be made from its report.
//!
//! Time is counted in *ticks*. Each operator of forward has one, and so has each other operator that allocates. An
//! operator is known by its position among those of forward; backward's are known by the one that they differentiate.

use serde::{Deserialize, Serialize, Serializer};

pub use super::lazy_trace::LazyTrace;
use crate::whole_number;

/// 72 PB. Sums of a few such figures still fit in 64 bits.
const MOST_BYTES: u128 = 1 << 56;

/// One step on one device.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Trace {
    /// With one, the lists are empty, except that `levels` may have the peak.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub obstacle: Option<Obstacle>,
    /// Forward and backward.
    #[serde(deserialize_with = "whole_number::deserialize")]
    pub step_flops: u128,
    /// In all operators. `None` unless time was measured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step_nanoseconds: Option<u64>,
    /// The optimiser's state.
    pub optimizer_bytes: u64,
    /// Whether the step made that state. `levels` are then those of a later step, which has it from the start.
    pub is_first_step: bool,
    /// Whether anything wrote a trainable tensor after a backward.
    pub updates_weights: bool,
    /// Live bytes at each tick, on the scale of the peak.
    pub levels: Vec<u64>,
    /// For each call of backward, its first tick and the first after it.
    pub backwards: Vec<(usize, usize)>,
    /// The names of the operators that have FLOPs.
    pub products: Vec<String>,
    /// Those of forward, in order, without views.
    pub operators: Vec<TracedOperator>,
    /// Those that forward allocated, in order.
    pub storages: Vec<TracedStorage>,
    /// The bytes of each gradient, its first tick, and the first at which it is gone.
    pub gradients: Vec<(u64, usize, usize)>,
    /// Those that a checkpoint could be put around.
    pub modules: Vec<TracedModule>,
}

/// Why a step was not recorded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Obstacle {
    /// It ran no backward.
    NoBackward,
    /// It has checkpoints already.
    Checkpointed,
    /// It has too many steps or operators.
    TooLong,
    /// Its bytes are too many to add up.
    TooLarge,
    /// Its forward ran on several threads.
    Threads,
    /// One from a later release.
    #[serde(other)]
    Other,
}

/// Why a module must not run twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Hazard {
    /// It changes an object that it is given, such as a cache.
    ChangesArgument,
    /// It changes one of its own attributes.
    ChangesItself,
    /// It has a generator of its own, which a recompute would not rewind.
    OwnGenerator,
    /// It updates running statistics that nothing would put back.
    Statistics,
    /// A tensor from outside it is overwritten, by it or after it.
    Overwritten,
    /// Backward goes through it twice, or is itself differentiated.
    BackwardTwice,
    /// One from a later release.
    #[serde(other)]
    Other,
}

/// What would checkpoint a module, and so what a plan may ask of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Checkpointer {
    /// PyTorch's own, which can keep any products.
    Pytorch,
    /// A tch checkpoint that is turned off. A plan only turns it on, so these are its own options.
    Tch {
        /// `Keep::Matmuls`.
        keeps_products: bool,
        /// `stop_early`.
        stops_early: bool,
    },
    /// A tch checkpoint that takes its options from the plan.
    TchPlanned,
    /// A plain tch checkpoint that is yet to be written, around a block whose ends are a guess.
    TchGuessed,
}

/// One module, with all its calls.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TracedModule {
    /// Its dotted name.
    pub name: String,
    /// The other rows that hold the same work, since a tch program may know it by any of them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub aliases: Vec<String>,
    /// What would checkpoint it.
    pub checkpointer: Checkpointer,
    /// `None` if it is safe to run twice.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hazard: Option<Hazard>,
    /// The first operator of each call, and the first after it.
    pub calls: Vec<(usize, usize)>,
}

/// What an operator's backward needs from its forward.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "u8")]
pub enum Saves {
    /// No tensor.
    #[default]
    Nothing,
    /// Only tensors that it was given. A recompute has those before it runs the operator.
    Arguments,
    /// Something that it made.
    Results,
    /// It ran with autograd off, perhaps inside a custom function, which may save anything.
    Unknown,
}

impl TryFrom<u8> for Saves {
    type Error = &'static str;

    fn try_from(number: u8) -> Result<Self, Self::Error> {
        let all = [Self::Nothing, Self::Arguments, Self::Results, Self::Unknown];
        all.get(usize::from(number)).copied().ok_or("what an operator saves is a number from 0 to 3")
    }
}

/// One operator of forward. There are many, so each is saved as a list of its fields.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub struct TracedOperator {
    /// When it ran.
    pub tick: usize,
    /// Its own.
    pub flops: u64,
    /// 0 unless time was measured.
    pub nanoseconds: u64,
    /// What it read and wrote.
    pub bytes_moved: u64,
    /// Its name's position in [`Trace::products`].
    pub product: Option<usize>,
    /// What its backward needs.
    pub saves: Saves,
    /// `None` if its backward ran no operator.
    pub backward: Option<BackwardTicks>,
}

impl Serialize for TracedOperator {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { tick, flops, nanoseconds, bytes_moved, product, saves, backward } = self;
        let backward = backward.map(|BackwardTicks { first, end, first_bytes }| (first, end, first_bytes));
        (tick, flops, nanoseconds, bytes_moved, product, *saves as u8, backward).serialize(serializer)
    }
}

/// When an operator's backward ran.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub struct BackwardTicks {
    /// Its first tick.
    pub first: usize,
    /// The first tick after it.
    pub end: usize,
    /// What was allocated at the first. A recompute comes before that.
    pub first_bytes: u64,
}

/// One storage that forward allocated. It is saved as a list of its fields.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub struct TracedStorage {
    /// Its size.
    pub bytes: u64,
    /// The operator that allocated it.
    pub maker: usize,
    /// The first tick at which it is gone.
    pub freed: usize,
    /// The operators that were given it, in order.
    pub readers: Vec<usize>,
    /// The operators whose backward was given it.
    pub savers: Vec<usize>,
    /// Whether an operator wrote to it in place.
    pub is_overwritten: bool,
    /// Whether it lasts to the end of forward, saved or not: the model returns it, or autocast has cached it.
    pub outlasts_forward: bool,
}

impl Serialize for TracedStorage {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { bytes, maker, freed, readers, savers, is_overwritten, outlasts_forward } = self;
        (bytes, maker, freed, readers, savers, is_overwritten, outlasts_forward).serialize(serializer)
    }
}

impl Trace {
    /// Whether every position is in its list, every list in its order, and no sum can overflow.
    pub(crate) fn is_whole(&self) -> bool {
        let (ticks, operators) = (self.levels.len(), self.operators.len());
        let is_sound_operator = |operator: &TracedOperator| {
            let is_after_it = |backward: BackwardTicks| {
                operator.tick < backward.first
                    && backward.first < backward.end
                    && backward.end <= ticks
                    && u128::from(backward.first_bytes) <= MOST_BYTES
            };
            operator.tick < ticks
                && operator.product.is_none_or(|product| product < self.products.len())
                && operator.backward.is_none_or(is_after_it)
        };
        let is_sound_storage = |storage: &TracedStorage| {
            self.operators.get(storage.maker).is_some_and(|maker| (maker.tick..=ticks).contains(&storage.freed))
                && storage.readers.iter().chain(&storage.savers).all(|&operator| operator < operators)
        };
        let calls_in_order = |module: &TracedModule| {
            module.calls.iter().all(|&(start, end)| start < end && end <= operators)
                && module.calls.is_sorted_by(|earlier, later| earlier.1 <= later.0)
        };
        let storage_bytes = self.storages.iter().map(|storage| storage.bytes);
        let other_bytes = self.gradients.iter().map(|gradient| gradient.0).chain(self.levels.iter().copied().max());

        self.operators.iter().all(is_sound_operator)
            && self.operators.is_sorted_by(|earlier, later| earlier.tick < later.tick)
            && self.storages.iter().all(is_sound_storage)
            && self.storages.is_sorted_by_key(|storage| storage.maker)
            && self.backwards.iter().all(|&(start, end)| start <= end && end <= ticks)
            && self.backwards.is_sorted_by(|earlier, later| earlier.1 <= later.0)
            && self.gradients.iter().all(|&(_, first, end)| first <= end && end <= ticks)
            && self.modules.iter().all(calls_in_order)
            && storage_bytes.chain(other_bytes).map(u128::from).sum::<u128>() <= MOST_BYTES
    }
}
