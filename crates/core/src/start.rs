//! What a count starts with.

use std::sync::Arc;

use tch_flops_report::Location;

use crate::context::{NodeId, Renumbering};
use crate::settings::Settings;
use crate::weight_names::WeightNames;

/// Steps differ in the numbers of their nodes, so each is compared as if its first had this one. No thread gets this far.
const COMMON_FIRST_NODE: u64 = 1 << 62;

pub(crate) struct Start {
    pub settings: Arc<Settings>,
    pub names: Option<Arc<WeightNames>>,
    pub first_node: NodeId,
    pub at: Location,
}

impl Start {
    /// From the count's own numbers to those by which counts are compared.
    #[inline]
    pub fn renumbering(&self) -> Renumbering {
        Renumbering { thread: self.first_node.thread, from: self.first_node.number, to: COMMON_FIRST_NODE }
    }
}
