//! What an operator does with the memory of its tensors.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;

/// These return their argument's storage, though their schemas do not say so.
const HIDDEN_VIEWS: &str = "_unsafe_view unsafe_split unsafe_split_with_sizes";
/// These allocate and write nothing. `lift_fresh` stands for the making of a tensor from a program's own data.
const ALLOCATE_ONLY: &str = "empty empty_strided empty_like empty_permuted new_empty new_empty_strided lift_fresh";
/// These take only a shape and a dtype from their first argument.
const READ_NO_ARGUMENT: &str =
    "zeros_like ones_like full_like rand_like randn_like randint_like new_zeros new_ones new_full";
/// These write their first argument without reading it.
const OVERWRITE: &str =
    "copy_ fill_ zero_ normal_ uniform_ bernoulli_ random_ exponential_ _foreach_zero_ _foreach_copy_";
/// These read as much of their first argument as they return. A bag reads more, by a factor that only its values show.
const GATHER: &str =
    "embedding _embedding_bag _embedding_bag_forward_only index index_select gather take _unsafe_index masked_select";
/// These write as much of their first argument as they read of the others.
const SCATTER: &str = "index_put_ _index_put_impl_ index_add_ index_copy_ scatter_ scatter_add_ masked_scatter_";

/// These have two operands, either of which may be a weight.
const PLAIN_PRODUCTS: &str = "mm bmm mv dot";

/// These update running statistics, and most of their schemas do not say so.
const BATCH_NORMS: &str = "native_batch_norm cudnn_batch_norm miopen_batch_norm _batch_norm_with_update \
    _native_batch_norm_legit batch_norm_update_stats batch_norm_gather_stats batch_norm_gather_stats_with_counts";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Traffic {
    /// It reads its arguments and writes its results.
    Whole,
    View,
    AllocatesOnly,
    ReadsNoArgument,
    Overwrites,
    Gathers,
    Scatters,
    /// It is no work: a front end calls it with the gradients that exist when a count starts.
    ShowsGradients,
}

/// An operator as measuring sees it, whether or not it has FLOPs.
#[derive(Debug)]
pub struct AnyOperator {
    /// All overloads share one allocation.
    pub(super) name: Arc<str>,
    pub(super) traffic: Traffic,
    pub(super) is_batch_norm: bool,
    pub(super) is_cast: bool,
    pub(super) is_plain_product: bool,
    /// Its argument was made just before it, outside any operator.
    pub(super) lifts_new_data: bool,
    only_views: bool,
}

impl AnyOperator {
    /// An operator that lives as long as the process. `is_view` and `is_mutable` are what its schema says.
    pub fn leak(name: &str, is_view: bool, is_mutable: bool) -> &'static Self {
        let lists = [
            (HIDDEN_VIEWS, Traffic::View),
            (ALLOCATE_ONLY, Traffic::AllocatesOnly),
            (READ_NO_ARGUMENT, Traffic::ReadsNoArgument),
            (OVERWRITE, Traffic::Overwrites),
            (GATHER, Traffic::Gathers),
            (SCATTER, Traffic::Scatters),
        ];
        let has_it = |list: &str| list.split(' ').any(|listed| name.strip_prefix("aten::") == Some(listed));
        let listed = lists.into_iter().find(|(list, _)| has_it(list)).map(|(_, traffic)| traffic);
        let listed = listed.or((name == "tch_flops::gradients_at_start").then_some(Traffic::ShowsGradients));
        let traffic = listed.unwrap_or(if is_view { Traffic::View } else { Traffic::Whole });
        let [is_batch_norm, is_cast, is_plain_product, lifts_new_data, detaches] =
            [BATCH_NORMS, "_to_copy", PLAIN_PRODUCTS, "lift_fresh", "detach"].map(has_it);
        // `detach` is how a leaf gets its first gradient, and its result no longer shows that it is of a leaf.
        let only_views = traffic == Traffic::View && !is_mutable && !detaches;
        let name = shared(name);
        Box::leak(Box::new(Self {
            name,
            traffic,
            is_batch_norm,
            is_cast,
            is_plain_product,
            lifts_new_data,
            only_views,
        }))
    }

    /// Whether its calls say nothing of memory that the calls which use their results do not.
    #[inline]
    pub fn only_views(&self) -> bool {
        self.only_views
    }

    /// If it does not, it gives its device no work.
    pub fn moves_bytes(&self) -> bool {
        !matches!(self.traffic, Traffic::View | Traffic::AllocatesOnly | Traffic::ShowsGradients)
    }
}

/// The one allocation of a name.
fn shared(name: &str) -> Arc<str> {
    static NAMES: Mutex<BTreeSet<Arc<str>>> = Mutex::new(BTreeSet::new());
    let mut names = NAMES.lock();
    let name = names.get(name).cloned().unwrap_or_else(|| name.into());
    names.insert(name.clone());
    name
}
