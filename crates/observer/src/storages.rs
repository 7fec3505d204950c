//! Finds out when storages are freed or resized, without keeping them alive.
//!
//! libtorch tells nobody of either, so each watched storage is looked at again whenever an operator allocates. A
//! deleter of our own would be told, but CUDA's allocator passes over memory that has one in `record_stream`.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;
use tch_flops_core::{StorageChange, StorageId};

use crate::ffi::{TensorUse, WatchedStorage};
use crate::functions::cpp;

/// Up to this many storages, every allocation is followed by a look at them all, so figures are exact. A step of a
/// 70B model has fewer.
const ALWAYS_POLLED: usize = 8192;
/// Beyond that, a look comes when new bytes reach one part in this many of all. That bounds the error in a peak, and
/// keeps the cost from growing with the square of a long graph.
const PARTS: u64 = 1024;
/// As many as a small model has alive at once. Growing to that would be a cost that shows.
const FEW_STORAGES: usize = 400;

#[derive(Clone, Copy)]
struct Known {
    id: StorageId,
    /// Among those that are watched.
    position: u32,
}

#[derive(Default)]
pub(crate) struct WatchedStorages {
    /// Each holds a weak reference.
    watched: Vec<WatchedStorage>,
    by_address: FxHashMap<usize, Known>,
    /// Those of storages that are gone. All others are in use, from 0 on.
    free_ids: Vec<StorageId>,
    must_poll: bool,
    bytes: u64,
    bytes_since_poll: u64,
    was_in_backward: bool,
    changes: Vec<StorageChange>,
}

// SAFETY: the pointers are weak references, whose counts are atomic, and only sizes are read through them.
unsafe impl Send for WatchedStorages {}

impl WatchedStorages {
    /// Watches the storage of one of a call's tensors.
    ///
    /// # Safety
    /// The storage must be alive.
    #[inline]
    pub unsafe fn watch(&mut self, &TensorUse { storage, storage_bytes: bytes, .. }: &TensorUse) -> StorageId {
        if self.watched.capacity() == 0 {
            self.reserve();
        }
        match self.by_address.entry(storage.addr()) {
            Entry::Occupied(known) => {
                self.must_poll |= self.watched[known.get().position as usize].bytes != bytes;
                known.get().id
            }
            Entry::Vacant(new) => {
                // SAFETY: the caller's contract.
                unsafe { (cpp().watch_storage)(storage) };
                let position = self.watched.len() as u32;
                self.watched.push(WatchedStorage { storage, bytes });
                self.bytes_since_poll = self.bytes_since_poll.saturating_add(bytes.max(1));
                new.insert(Known { id: self.free_ids.pop().unwrap_or(position), position }).id
            }
        }
    }

    #[cold]
    fn reserve(&mut self) {
        self.watched.reserve(FEW_STORAGES);
        self.by_address.reserve(FEW_STORAGES);
    }

    /// Those of the storages at these addresses that are watched.
    pub fn ids_of(&self, addresses: &[usize]) -> Vec<StorageId> {
        addresses.iter().filter_map(|address| Some(self.by_address.get(address)?.id)).collect()
    }

    /// What has changed, if the call whose storages have just been watched makes that matter.
    #[inline]
    pub fn changes_before_call(&mut self, is_in_backward: bool) -> &[StorageChange] {
        let has_phase_changed = std::mem::replace(&mut self.was_in_backward, is_in_backward) != is_in_backward;
        let must_poll = std::mem::take(&mut self.must_poll) || has_phase_changed;
        let unnoticed_bytes = if self.watched.len() <= ALWAYS_POLLED { 0 } else { self.bytes / PARTS };
        if must_poll || self.bytes_since_poll > unnoticed_bytes { self.poll() } else { &[] }
    }

    /// What has changed since the last look.
    pub fn poll(&mut self) -> &[StorageChange] {
        self.changes.clear();
        let mut position = 0;
        loop {
            let rest = &mut self.watched[position..];
            // SAFETY: each of these holds a weak reference, which keeps its storage's header readable.
            position += unsafe { (cpp().find_changed_storage)(rest.as_mut_ptr(), rest.len()) };
            let Some(&WatchedStorage { storage, bytes }) = self.watched.get(position) else { break };
            let bytes = (bytes != WatchedStorage::FREED).then_some(bytes);
            let id = if bytes.is_some() { self.by_address[&storage.addr()].id } else { self.forget(position) };
            self.changes.push(StorageChange { storage: id, bytes });
        }
        self.bytes_since_poll = 0;
        if self.watched.len() > ALWAYS_POLLED {
            self.bytes = self.watched.iter().map(|watched| watched.bytes).fold(0, u64::saturating_add);
        }
        &self.changes
    }

    fn forget(&mut self, position: usize) -> StorageId {
        let gone = self.watched.swap_remove(position);
        let id = self.by_address.remove(&gone.storage.addr()).expect("it was watched").id;
        self.free_ids.push(id);
        if let Some(moved) = self.watched.get(position).and_then(|moved| self.by_address.get_mut(&moved.storage.addr()))
        {
            moved.position = position as u32;
        }
        // SAFETY: this gives up the reference that `watch` took.
        unsafe { (cpp().unwatch_storage)(gone.storage) };
        id
    }
}

impl Drop for WatchedStorages {
    fn drop(&mut self) {
        // SAFETY: as in `forget`.
        self.watched.iter().for_each(|watched| unsafe { (cpp().unwatch_storage)(watched.storage) });
    }
}
