//! Decides which row each operator belongs to.
//!
//! No set of "open modules" is moved about during backward. Each forward operator is placed once, and
//! backward and recompute look that place up.

mod lookalike;
mod named;
mod names;
mod placer;
mod scope;
mod timeline;
mod trail;
mod tree;
mod weights;

pub use named::{Named, named};
pub use names::ScriptModule;
pub(crate) use names::{NameClash, Names, Source, owner_path};
pub(crate) use placer::{Place, Placer, Spot};
pub(crate) use scope::OpenScopes;
pub use scope::{Scope, scope};
pub(crate) use timeline::{Found, Placed};
pub(crate) use trail::{Retraced, Trail};
pub(crate) use tree::{MAX_DEPTH, RowId, Tree};
pub(crate) use weights::Weights;
