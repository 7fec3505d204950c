//! Finds a report's row by its path, in constant time.

use std::fmt;
use std::hash::BuildHasher;
use std::sync::{Arc, OnceLock};

use hashbrown::HashTable;
use rustc_hash::FxBuildHasher;

use crate::row::Row;

/// Each row's position, by its path. The first lookup builds it, since most reports never have one. Clones share it.
///
/// It holds no paths, so that the index of a large report still fits in the processor's cache.
#[derive(Clone, Default)]
pub(crate) struct RowIndex(OnceLock<Arc<HashTable<u32>>>);

impl RowIndex {
    /// `rows` must be the same at every call.
    pub fn position(&self, rows: &[Row], path: &str) -> Option<usize> {
        let positions = self.0.get_or_init(|| Arc::new(positions_of(rows)));
        let found = positions.find(FxBuildHasher.hash_one(path), |&position| rows[position as usize].path() == path);
        found.map(|&position| position as usize)
    }
}

fn positions_of(rows: &[Row]) -> HashTable<u32> {
    let hash = |&position: &u32| FxBuildHasher.hash_one(rows[position as usize].path());
    let mut positions = HashTable::with_capacity(rows.len());
    for position in (0..).take(rows.len()) {
        positions.insert_unique(hash(&position), position, hash);
    }
    positions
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
