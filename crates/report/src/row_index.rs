//! Finds a report's row by its path, in constant time.

use std::fmt;
use std::sync::{Arc, OnceLock};

use rustc_hash::FxHashMap;

use crate::row::Row;

/// Each row's position, by its path. The first lookup builds it, since most reports never have one. Clones share it.
#[derive(Clone, Default)]
pub(crate) struct RowIndex(OnceLock<Arc<FxHashMap<Arc<str>, usize>>>);

impl RowIndex {
    /// `rows` must be the same at every call.
    pub fn position(&self, rows: &[Row], path: &str) -> Option<usize> {
        let positions = self.0.get_or_init(|| Arc::new(rows.iter().map(|row| row.path.clone()).zip(0..).collect()));
        positions.get(path).copied()
    }
}

/// A lookup must not change how a report compares or prints.
impl PartialEq for RowIndex {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for RowIndex {}

impl fmt::Debug for RowIndex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}
