//! Why a segment cannot give back its activations.

use crate::hierarchy::OpenScopes;
use crate::op::Location;
use crate::util::{counted, printable};

const SAME_WORK: &str =
    "make it do the same work each time: pass what changes as an input, and keep no state in the module";
const CHANGE_LATER: &str = "change it after backward, or use an operator that is not in place";

#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error("cannot run again: input {0} was changed in place after the segment took it; {CHANGE_LATER}")]
    InputChanged(usize),
    #[error(
        "cannot run again: a weight or another tensor that it read, of shape {0:?}, was changed in place; {CHANGE_LATER}"
    )]
    ReadChanged(Vec<i64>),
    #[error("cannot run again: its module was changed with `with_mut` since its forward; change it after backward")]
    Edited,
    #[error("saved a tensor for backward, {0}, that was then changed in place; {CHANGE_LATER}")]
    SavedChanged(String),
    #[error("saved {} for backward the first time and {again} the second; {SAME_WORK}", counted(*first as u64, "tensor"))]
    OtherCount { first: usize, again: usize },
    #[error("saved {first} for backward the first time and {again} in its place the second; {SAME_WORK}")]
    OtherTensor { first: String, again: String },
    #[error("ran other random operators the second time; {SAME_WORK}")]
    OtherDraws,
    #[error("panicked when it ran again ({}); {SAME_WORK}", printable(.0))]
    Panicked(String),
    #[error(
        "draws random numbers, and another thread drew from the same generator while it first ran, so its draws \
         cannot be repeated; keep other threads, such as data loaders, off libtorch's generator during forward"
    )]
    OtherThreadDrew,
    #[error(
        "has a cuDNN RNN with dropout, whose random state cannot be saved; use one RNN per layer with `dropout` \
         between them, or move the RNN out of the segment"
    )]
    HiddenRandomState,
    #[error(
        "was needed while its module was already running; do not call a checkpoint, or backward through it, from inside itself"
    )]
    Reentered,
    #[error("could not be set up: {0}")]
    Libtorch(String),
    /// The whole message of an outer segment that was to give this one its input.
    #[error("{0}")]
    Outer(String),
}

impl Failure {
    pub fn message(&self, scopes: &OpenScopes, at: Location) -> String {
        match (self, scopes.path()) {
            (Self::Outer(message), _) => message.clone(),
            (_, path) if path.is_empty() => format!("the checkpoint made at {at} {self}"),
            (_, path) => format!("the checkpoint in `{}`, made at {at}, {self}", printable(&path)),
        }
    }
}
