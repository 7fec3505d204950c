//! The names that a user gives to weights, and the rows that those spell.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use smallvec::SmallVec;
use tch_flops_report::Location;

use crate::tree::{RowId, Tree, parts};
use crate::weight_origin::WeightOrigin;

/// FNV-1a's constants. Saved reports hold its hashes, so they are the same in every release.
const FNV_OFFSET: u64 = 0xcbf2_9ce4_8422_2325;
const FNV_PRIME: u64 = 0x100_0000_01b3;

/// What `torch.nn.utils` adds to the name of a weight that it prunes or normalises.
const REPARAMETRISED: [&str; 4] = ["_orig", "_g", "_v", "_u"];
/// The child in which `torch.nn.utils.parametrize` keeps what a layer's weights are computed from.
const PARAMETRIZATIONS: &str = "parametrizations";

/// Tells parameters from buffers. A buffer counts as a parameter only if an operator uses it as a weight.
#[derive(Clone, Copy, Debug)]
pub enum ParameterRule {
    /// It is known to be one.
    Always,
    /// It is one if its name ends as a layer's weight or bias does, unless it is a mask.
    BySuffix,
    /// It is one unless its name is that of a norm's running statistic.
    UnlessStatistic,
    /// It is one unless it is a running statistic or a mask.
    UnlessStatisticOrMask,
    /// It is known to be a buffer, however it is used. Its work goes to the module that holds it.
    Never,
}

/// What a count has seen of its named weights, apart from counted operators.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SignOfUse {
    /// Nothing suggests that these are the weights of the model that ran.
    None,
    /// A product used a lasting tensor with no gradient, which may have been computed from them before the count.
    Possible,
    /// An operator that is not counted read one.
    Certain,
}

#[derive(Clone, Debug)]
pub(crate) struct NamedWeight {
    name: Arc<str>,
    pub is_parameter: bool,
    pub is_never_a_parameter: bool,
    /// Its key in a report's weight sets. A source's parameters share one, since they are always counted together.
    pub set: u64,
}

/// The names from one call of `with_names` or its kin. `T` is what a front end recognises a weight by.
#[derive(Debug)]
pub struct NameSource<T> {
    weights: Vec<(NamedWeight, Arc<T>)>,
    /// Whether its names win over other sources' names for the same weights.
    pub comes_first: bool,
    /// How to give the right weights, if these turn out to be others.
    pub how_to_name: &'static str,
    has_empty_name: bool,
    at: Location,
}

impl<T> NameSource<T> {
    /// Each weight has a name, a shape, a rule and its identity.
    pub fn new(
        prefix: Option<&str>,
        weights: impl IntoIterator<Item = (String, Vec<i64>, ParameterRule, T)>,
        at: Location,
    ) -> Self {
        let is_empty = |name: &str| parts(name).next().is_none();
        let mut has_empty_name = prefix.is_some_and(is_empty);
        let mut named = Vec::new();
        for (name, shape, rule, identity) in weights {
            has_empty_name |= is_empty(&name);
            let name = parts(prefix.unwrap_or("")).chain(parts(&name)).collect::<Vec<_>>().join(".");
            let (is_parameter, set) = (rule.holds_for(&name, &shape), weight_hash(&name, &shape));
            // Many layers may share a mask, so it names no row.
            if !is_parameter && is_mask(last_part(&name), &shape) {
                continue;
            }
            let is_never_a_parameter = matches!(rule, ParameterRule::Never);
            named.push((NamedWeight { name: name.into(), is_parameter, is_never_a_parameter, set }, identity));
        }
        let parameters = named.iter().filter(|(weight, _)| weight.is_parameter);
        let shared_set = parameters.fold(0, |set, (weight, _)| weight.set.wrapping_add(set));
        let in_its_set = |(weight, identity): (NamedWeight, T)| {
            let set = if weight.is_parameter { shared_set } else { weight.set };
            (NamedWeight { set, ..weight }, Arc::new(identity))
        };
        let weights = named.into_iter().map(in_its_set).collect();
        let how_to_name = "call `with_names` after building the model, with that model's VarStore";
        Self { weights, comes_first: false, how_to_name, has_empty_name, at }
    }
}

impl NamedWeight {
    /// The row of a product with it.
    fn owner_path(&self) -> &str {
        if self.is_never_a_parameter { module_path(&self.name) } else { owner_path(&self.name) }
    }
}

impl ParameterRule {
    fn holds_for(self, name: &str, shape: &[i64]) -> bool {
        let last = last_part(name);
        match self {
            Self::Always => true,
            Self::BySuffix => is_layer_parameter(last.trim_end_matches("_orig")) && !is_mask(last, shape),
            Self::UnlessStatistic => !is_statistic(last),
            Self::UnlessStatisticOrMask => !is_statistic(last) && !is_mask(last, shape),
            Self::Never => false,
        }
    }
}

/// What a weight adds to the key of its set.
pub fn weight_hash(name: &str, shape: &[i64]) -> u64 {
    let bytes = name.bytes().chain(shape.iter().copied().flat_map(i64::to_le_bytes));
    bytes.fold(FNV_OFFSET, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(FNV_PRIME))
}

fn last_part(name: &str) -> &str {
    parts(name).next_back().unwrap_or("")
}

/// tch adds `__7` to a name that is taken.
fn is_statistic(last: &str) -> bool {
    ["running_mean", "running_var", "num_batches_tracked"].iter().any(|stem| last.starts_with(stem))
}

/// GPT-2 calls its causal mask `bias`. That is a square of positions, and a layer's bias is one row.
fn is_mask(last: &str, shape: &[i64]) -> bool {
    let is_square = matches!(shape, [.., rows, columns] if rows == columns && *rows > 1);
    matches!(last, "mask" | "masked_bias") || last.ends_with("_mask") || (last == "bias" && is_square)
}

/// `weight`, `bias`, or one of an RNN's, such as `weight_ih_l0_reverse`.
fn is_layer_parameter(last: &str) -> bool {
    let Some(rest) = last.strip_prefix("weight").or_else(|| last.strip_prefix("bias")) else { return false };
    let Some(layer) = ["_ih", "_hh", "_hr"].iter().find_map(|kind| rest.strip_prefix(kind)) else {
        return rest.is_empty();
    };
    let number = layer.strip_suffix("_reverse").unwrap_or(layer).strip_prefix("_l");
    layer.is_empty() || number.is_some_and(|number| number.parse::<u32>().is_ok())
}

/// The module that holds a tensor. A parametrization's tensors are its layer's.
fn module_path(name: &str) -> &str {
    let outer_paths = || name.rmatch_indices('.').map(|(dot, _)| &name[..dot]);
    let parametrizations = outer_paths().find(|path| last_part(path) == PARAMETRIZATIONS);
    parametrizations.unwrap_or(name).rsplit_once('.').map_or("", |(module, _)| module)
}

/// The row that a weight's name spells: the name without a final `weight`, `bias` or RNN suffix, or PyTorch's name for
/// a part of one.
///
/// A bare `weight` stays, so that layers on one path do not merge.
pub fn owner_path(name: &str) -> &str {
    let last = last_part(name);
    let stem = REPARAMETRISED.iter().find_map(|suffix| last.strip_suffix(suffix)).unwrap_or(last);
    let is_parametrized = parts(name).rev().skip(1).any(|part| part == PARAMETRIZATIONS);
    let is_of_a_layer = is_parametrized || (is_layer_parameter(stem) && !matches!(name, "weight" | "bias"));
    if is_of_a_layer { module_path(name) } else { name }
}

/// Two different tensors under one name.
#[derive(Clone, Debug)]
pub struct NameClash {
    /// The name.
    pub path: String,
    /// Where it was given first.
    pub first: Location,
    /// Where it was given again.
    pub second: Location,
}

/// All of a counter's names. Built once, and shared by its counts.
#[derive(Debug)]
pub struct WeightNames {
    pub(crate) tree: Arc<Tree>,
    /// Each weight once. A parameter has the row that its name spells.
    pub(crate) weights: Vec<(NamedWeight, RowId)>,
    pub(crate) given_at: Location,
    pub(crate) how_to_name: &'static str,
    pub(crate) empty_names_at: Vec<Location>,
}

impl WeightNames {
    /// Joins sources, and gives the identity of each weight beside the names. `None` if there is no source.
    ///
    /// Identities with the same `address` are one tied weight, which keeps its first name.
    ///
    /// # Errors
    /// Two different weights have one name.
    #[expect(clippy::type_complexity, reason = "a pair, of which there may be none")]
    pub fn join<T>(
        sources: &[Arc<NameSource<T>>],
        address: impl Fn(&T) -> Option<usize>,
    ) -> Result<Option<(Self, Vec<Arc<T>>)>, NameClash> {
        let Some((given_at, how_to_name)) = sources.first().map(|source| (source.at, source.how_to_name)) else {
            return Ok(None);
        };
        let (mut tree, mut weights, mut identities) = (Tree::default(), Vec::new(), Vec::new());
        let (mut addresses, mut name_places) = (HashSet::new(), HashMap::new());
        let (first, others) = sources.iter().partition::<Vec<_>, _>(|source| source.comes_first);
        for source in first.into_iter().chain(others) {
            for (weight, identity) in &source.weights {
                if address(identity).is_some_and(|address| !addresses.insert(address)) {
                    continue;
                }
                let must_be_unique = !weight.name.is_empty() && !weight.is_never_a_parameter;
                if let Some(first) = must_be_unique.then(|| name_places.insert(&weight.name, source.at)).flatten() {
                    return Err(NameClash { path: weight.name.to_string(), first, second: source.at });
                }
                // A buffer gets no row unless it is used, so the count makes that one.
                let path = if weight.is_parameter { weight.owner_path() } else { "" };
                weights.push((weight.clone(), tree.descend(RowId::ROOT, path)));
                identities.push(identity.clone());
            }
        }
        let empty_names_at = sources.iter().filter(|source| source.has_empty_name).map(|source| source.at).collect();
        Ok(Some((Self { tree: Arc::new(tree), weights, given_at, how_to_name, empty_names_at }, identities)))
    }

    pub(crate) fn len(&self) -> usize {
        self.weights.len()
    }

    /// The row that the name of a weight spells, in a tree that extends this one's.
    #[inline]
    pub(crate) fn owner(&self, weight: u32, tree: &mut Tree) -> RowId {
        let (weight, owner) = &self.weights[weight as usize];
        if weight.is_parameter { *owner } else { tree.descend(RowId::ROOT, weight.owner_path()) }
    }

    /// As [`owner`](Self::owner). A tensor from several weights has the row of the module that holds them all.
    pub(crate) fn row_of(&self, origin: WeightOrigin, tree: &mut Tree) -> RowId {
        match origin.shared_levels() {
            None => self.owner(origin.weight(), tree),
            Some(_) => self.module_of(origin).iter().fold(RowId::ROOT, |row, level| tree.child(row, level)),
        }
    }

    /// The levels of the module that holds an origin's weights.
    pub(crate) fn module_of(&self, origin: WeightOrigin) -> SmallVec<[&str; 8]> {
        let levels = parts(module_path(&self.weights[origin.weight() as usize].0.name));
        levels.take(origin.shared_levels().map_or(usize::MAX, usize::from)).collect()
    }

    /// Whether what is added to a product is a layer's own bias. Position scores are added to attention's, and many
    /// layers may share those.
    #[inline]
    pub(crate) fn is_layer_bias(&self, origin: WeightOrigin) -> bool {
        origin.is_itself() && !self.weights[origin.weight() as usize].0.is_never_a_parameter
    }

    pub(crate) fn is_parameter(&self, origin: WeightOrigin) -> bool {
        self.weights[origin.weight() as usize].0.is_parameter
    }
}
