//! Catches a user's panic without leaving libtorch's modes changed.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::ffi;

/// What tch's `no_grad` and `autocast` set, and do not put back if their closure panics.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Modes {
    grad: bool,
    cuda_autocast: bool,
    /// While this is above 0, autocast keeps its casts of weights.
    autocast_nesting: i32,
}

/// `catch_unwind`, for code after which the thread goes on training.
pub(crate) fn catch_panic<T>(work: impl FnOnce() -> T) -> std::thread::Result<T> {
    let before = ffi::tf_modes();
    catch_unwind(AssertUnwindSafe(work)).inspect_err(|_| ffi::tf_set_modes(before))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_inside_autocast_and_no_grad_leaves_neither_on() {
        let caught = catch_panic(|| {
            // SAFETY: these set thread-local flags, as `tch::autocast` does where there is a GPU.
            unsafe { (torch_sys::at_autocast_set_enabled(1), torch_sys::at_autocast_increment_nesting()) };
            tch::no_grad(|| std::panic::panic_any(ffi::tf_modes()))
        });
        let inside = *caught.unwrap_err().downcast::<Modes>().unwrap();
        assert_eq!(inside, Modes { grad: false, cuda_autocast: true, autocast_nesting: 1 });
        assert_eq!(ffi::tf_modes(), Modes { grad: true, cuda_autocast: false, autocast_nesting: 0 });
    }
}
