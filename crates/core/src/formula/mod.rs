//! Shapes in, FLOPs out. Nothing here calls libtorch.

// Each group imports only from the groups above it.
mod amount;

mod library;
mod operands;

mod attention;
mod convolution;
mod product;
mod recurrent;

mod definition;

mod part;
mod table;

mod class;
#[cfg(test)]
mod tests;

pub use attention::MaskArgument;
pub(crate) use attention::mask_argument;
pub use class::Class;
pub use definition::BoundFormula;
pub use library::Tf32;
pub use operands::Cost;
pub(crate) use part::{as_part, unmasked_share};
