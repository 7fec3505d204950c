//! Which named weight a tensor is or comes from, and how.

use std::num::NonZeroU64;

/// How a tensor came from its weight, from the surest way to the least sure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Derivation {
    /// It is the weight, or a view, a cast or a copy of it.
    Itself = 1,
    /// From named tensors and numbers alone.
    Computed,
    /// Also from a tensor with no name, which may be a mask or an activation.
    Mixed,
}

/// The named weight that a tensor is, or was computed from.
///
/// Its parts are packed in one word, since every call carries some, and a struct is copied field by field.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WeightOrigin(NonZeroU64);

// From the lowest bit: the weight, its shared levels plus one or else 0, and its derivation.
const SHARED_LEVELS_AT: u32 = 32;
const DERIVATION_AT: u32 = 48;

impl WeightOrigin {
    #[inline]
    fn new(weight: u32, shared_levels: Option<u8>, derivation: Derivation) -> Self {
        let shared_levels = shared_levels.map_or(0, |levels| u64::from(levels) + 1);
        let bits = u64::from(weight) | shared_levels << SHARED_LEVELS_AT | (derivation as u64) << DERIVATION_AT;
        Self(NonZeroU64::new(bits).expect("no derivation is 0"))
    }

    /// The weight itself, or a view, a cast or a copy of it.
    #[inline]
    pub fn itself(weight: u32) -> Self {
        Self::new(weight, None, Derivation::Itself)
    }

    /// Its position in the count's [`WeightNames`](crate::WeightNames). Of several weights, this is the largest.
    #[inline]
    pub fn weight(self) -> u32 {
        self.0.get() as u32
    }

    /// For several weights, how many levels of that one's name spell the module that holds them all.
    #[inline]
    pub(crate) fn shared_levels(self) -> Option<u8> {
        ((self.0.get() >> SHARED_LEVELS_AT) as u16).checked_sub(1).map(|levels| levels as u8)
    }

    #[inline]
    pub(crate) fn derivation(self) -> Derivation {
        let is_it = |&derivation: &Derivation| derivation as u64 == self.0.get() >> DERIVATION_AT;
        [Derivation::Itself, Derivation::Computed].into_iter().find(is_it).unwrap_or(Derivation::Mixed)
    }

    pub(crate) fn derived(self, derivation: Derivation) -> Self {
        Self::new(self.weight(), self.shared_levels(), derivation)
    }

    /// The origin that names a call's row: the first of those that are least likely to be an activation.
    #[inline(always)]
    pub fn surest(candidates: impl IntoIterator<Item = impl Into<Option<Self>>>) -> Option<Self> {
        let mut surest: Option<Self> = None;
        for candidate in candidates {
            let Some(candidate) = candidate.into() else { continue };
            if candidate.is_itself() {
                return Some(candidate);
            }
            surest = surest.filter(|surest| surest.derivation() <= candidate.derivation()).or(Some(candidate));
        }
        surest
    }

    #[inline]
    pub(crate) fn is_itself(self) -> bool {
        self.derivation() == Derivation::Itself
    }

    pub(crate) fn is_of_the_same_weights(self, other: Self) -> bool {
        (self.weight(), self.shared_levels()) == (other.weight(), other.shared_levels())
    }

    pub(crate) fn within(self, levels: usize) -> Self {
        Self::new(self.weight(), u8::try_from(levels).ok(), self.derivation())
    }
}
