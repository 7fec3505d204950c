//! The surroundings of a checkpointed segment: random state, autocast, and the tensors that it reads and writes.

use super::ffi::{self, Owned, Shared, Slice, check, last_error};

/// How a replay compared with the first run.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(dead_code, reason = "C++ constructs these")]
pub(crate) enum Verdict {
    Same,
    OtherDraws,
    OtherThreadDrew,
    HiddenRandomState,
}

/// What the first run of a segment saw.
#[derive(Debug)]
pub(crate) struct Recording(Shared);

impl Recording {
    /// The shape of a tensor that the segment read and that has changed in place since.
    pub fn changed(&self) -> Option<Vec<i64>> {
        let mut shape = Slice::of(&[]);
        // SAFETY: the pointer came from `tf_run_recording`. The shape is in it, and complete recordings do not change.
        unsafe { ffi::tf_recording_changed(self.0.0.get(), &mut shape).then(|| shape.get().to_vec()) }
    }
}

/// A run of a segment on this thread.
pub(crate) struct Run(Owned);

impl Run {
    /// Runs `work` for the first time, and records it.
    pub fn first<T>(work: impl FnOnce() -> T) -> Result<(T, Recording), String> {
        let run = Self::begin(None)?;
        let value = work();
        run.close()?;
        // SAFETY: the run is alive, and the result is new and of the type that this frees.
        let recording = unsafe { Owned::new(ffi::tf_run_recording(run.0.get()), ffi::tf_recording_free) };
        Ok((value, Recording(Shared(recording.ok_or_else(last_error)?))))
    }

    /// Runs `work` in the surroundings of `recording`.
    pub fn again(recording: &Recording, work: impl FnOnce()) -> Result<Verdict, String> {
        let run = Self::begin(Some(recording))?;
        work();
        run.close()
    }

    fn begin(recording: Option<&Recording>) -> Result<Self, String> {
        let recording = recording.map_or(std::ptr::null(), |recording| recording.0.0.get());
        // SAFETY: the recording is null or alive. The callers free runs in reverse order, on this thread.
        unsafe { Owned::new(ffi::tf_run_begin(recording), ffi::tf_run_free) }.map(Self).ok_or_else(last_error)
    }

    fn close(&self) -> Result<Verdict, String> {
        let mut verdict = Verdict::Same;
        // SAFETY: the run is alive.
        check(unsafe { ffi::tf_run_close(self.0.get(), &mut verdict) }).map(|()| verdict)
    }
}
