//! The one table through which Rust calls C++: the mirror of `cpp/functions.h`.

use std::ffi::{CStr, c_char};
use std::sync::OnceLock;

use tch_flops_core::NodeId;

use crate::ffi::{
    Callbacks, Context, Memory, Modes, Opaque, OperandPositions, SeenBy, Slice, Tensor, Text, WatchedStorage,
};
#[cfg(feature = "linked")]
use crate::ffi::{LinkedCallbacks, ResultShape};

const TABLE_VERSION: u32 = 5;

/// Defines the table and the list of its names. A function that takes no pointer is `safe`.
macro_rules! table {
    ($($(#[$only:meta])? $safety:ident fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// Every function is `noexcept`.
        #[repr(C)]
        pub(crate) struct Functions {
            table_version: u32,
            names: *const c_char,
            $($(#[$only])? pub $name: table!(@type $safety ($($argument),*) $($result)?),)*
        }

        const NAMES: &[&str] = &[$($(#[$only])? stringify!($name),)*];
    };
    (@type safe ($($argument:ty),*) $($result:ty)?) => { extern "C" fn($($argument),*) $(-> $result)? };
    (@type unsafe ($($argument:ty),*) $($result:ty)?) => { unsafe extern "C" fn($($argument),*) $(-> $result)? };
}

table! {
    unsafe fn install(&Callbacks) -> bool;
    unsafe fn list_operators(*mut Opaque, unsafe extern "C" fn(*mut Opaque, Text, Text, Text)) -> bool;
    unsafe fn hook(Text, Text, *const Opaque, SeenBy, OperandPositions) -> bool;
    safe fn last_error() -> Text;
    unsafe fn set_text(*mut Opaque, Text);

    safe fn context() -> Context;
    safe fn set_tag(u64, bool);
    safe fn tag_at(usize) -> u64;
    safe fn hide() -> u64;
    safe fn reveal(u64);
    safe fn visible() -> bool;
    safe fn grad_enabled() -> bool;
    safe fn modes() -> Modes;
    safe fn set_modes(Modes);
    safe fn set_cpu_autocast(bool) -> bool;

    unsafe fn memory(*const Tensor) -> Memory;
    unsafe fn shape(*const Tensor) -> Slice<i64>;
    unsafe fn leaves(*const Tensor, NodeId, *mut usize, usize) -> usize;
    unsafe fn base(*const Tensor) -> *const Tensor;
    unsafe fn sample(*const Tensor, *mut f64, usize) -> usize;
    unsafe fn weak_tensor(*const Tensor) -> *mut Opaque;
    unsafe fn weak_tensor_memory(*const Opaque) -> Memory;
    unsafe fn weak_tensor_free(*mut Opaque);
    unsafe fn weak_storage(*const Tensor) -> *mut Opaque;
    unsafe fn weak_storage_alive(*const Opaque) -> bool;
    unsafe fn weak_storage_free(*mut Opaque);
    unsafe fn weak_node(*const Tensor, &mut NodeId) -> *mut Opaque;
    unsafe fn weak_node_alive(*const Opaque) -> bool;
    unsafe fn weak_node_free(*mut Opaque);
    unsafe fn are_unmoved(Slice<Memory>) -> bool;
    unsafe fn weak_tensor_mark(*const Opaque) -> usize;
    unsafe fn mark(*const Tensor);
    unsafe fn is_marked(*const Tensor) -> bool;

    unsafe fn show_gradients(Slice<*const Opaque>);
    unsafe fn timer_has_finished(*const Opaque) -> bool;
    unsafe fn timer_nanoseconds(*const Opaque, &mut u64) -> bool;
    unsafe fn timer_free(*mut Opaque);
    unsafe fn device_name(i8, i8) -> Text;
    unsafe fn watch_storage(*const Opaque);
    unsafe fn unwatch_storage(*const Opaque);
    unsafe fn find_changed_storage(*mut WatchedStorage, usize) -> usize;

    safe fn gpus_in_use() -> u64;
    unsafe fn wait_for_device(Text) -> bool;
    safe fn tf32_choose(bool) -> *mut Opaque;
    unsafe fn tf32_restore(*mut Opaque);
    unsafe fn mask_count(*const Tensor, i64, i64, &mut u64, &mut bool) -> *mut Opaque;
    unsafe fn mask_unmasked_pairs(*const Opaque, &mut u64) -> bool;
    unsafe fn mask_free(*mut Opaque);

    #[cfg(feature = "linked")] unsafe fn install_linked(&LinkedCallbacks);
    #[cfg(feature = "linked")] unsafe fn script_buffers(*const Opaque, *mut Opaque, unsafe extern "C" fn(*mut Opaque, Text, *const Tensor)) -> bool;
    #[cfg(feature = "linked")] unsafe fn segment_begin(*mut Opaque, Text, Slice<*const Tensor>, bool, bool) -> *mut Opaque;
    #[cfg(feature = "linked")] unsafe fn segment_end(*const Opaque, u64, Slice<*const Tensor>) -> bool;
    #[cfg(feature = "linked")] unsafe fn segment_free(*mut Opaque);
    #[cfg(feature = "linked")] unsafe fn push_tensor(*mut Opaque, *const Tensor);
    #[cfg(feature = "linked")] safe fn nanoseconds_in_checks() -> u64;
    #[cfg(feature = "linked")] safe fn release_abandoned_segments(u64, bool) -> bool;
    #[cfg(feature = "linked")] safe fn show_stand_ins(bool) -> bool;
    #[cfg(feature = "linked")] unsafe fn see_product(Text, Text) -> bool;
    #[cfg(feature = "linked")] unsafe fn supply_shape(Text, Text, *const Opaque) -> bool;
    #[cfg(feature = "linked")] unsafe fn add_result_shape(*mut Opaque, ResultShape);
    #[cfg(feature = "linked")] unsafe fn dry_run_begin(bool) -> *mut Opaque;
    #[cfg(feature = "linked")] unsafe fn dry_run_end(*mut Opaque) -> bool;
    #[cfg(feature = "linked")] unsafe fn dry_run_free(*mut Opaque);
    #[cfg(feature = "linked")] unsafe fn tap_begin(*const Opaque) -> *mut Opaque;
    #[cfg(feature = "linked")] unsafe fn tap_free(*mut Opaque);
    #[cfg(feature = "linked")] unsafe fn forward_signature(*const Opaque, *mut Opaque, unsafe extern "C" fn(*mut Opaque, Text)) -> bool;
    #[cfg(feature = "linked")] unsafe fn run_forward(*const Opaque, *const Opaque, usize, *mut Opaque, unsafe extern "C" fn(*mut Opaque, *const Tensor)) -> bool;
}

// SAFETY: C++ never changes the table, and `names` points to a string literal.
unsafe impl Sync for Functions {}

static FUNCTIONS: OnceLock<&'static Functions> = OnceLock::new();

/// # Safety
/// `table` must come from `tch_flops_functions`, of any version, in code that is never unloaded.
unsafe fn checked(table: *const Functions) -> Result<&'static Functions, String> {
    // SAFETY: every version's table starts with these two fields.
    let (version, names) = unsafe { ((*table).table_version, CStr::from_ptr((*table).names)) };
    if version != TABLE_VERSION || !names.to_string_lossy().split_whitespace().eq(NAMES.iter().copied()) {
        return Err("the C++ observer was built from other sources than this version of tch-flops".into());
    }
    // SAFETY: it is this version's table.
    Ok(unsafe { &*table })
}

#[cfg(feature = "linked")]
#[inline]
pub(crate) fn cpp() -> &'static Functions {
    unsafe extern "C" {
        safe fn tch_flops_functions() -> *const Functions;
    }
    // SAFETY: it is linked into this program.
    FUNCTIONS.get_or_init(|| unsafe { checked(tch_flops_functions()) }.expect("both sides were built together"))
}

#[cfg(not(feature = "linked"))]
#[inline]
pub(crate) fn cpp() -> &'static Functions {
    FUNCTIONS.get().expect("a front end loads the observer before it counts")
}

/// Loads a build of the [`SOURCES`](crate::SOURCES) into this process, unless one has been loaded.
///
/// # Errors
/// The file cannot be loaded, or was built from other sources.
#[cfg(not(feature = "linked"))]
pub fn load(library: &std::path::Path) -> Result<(), String> {
    if FUNCTIONS.get().is_some() {
        return Ok(());
    }
    let message = |error: libloading::Error| std::error::Error::source(&error).unwrap_or(&error).to_string();
    // SAFETY: the caller built the file from this crate's sources, which run nothing as they load. It is leaked,
    // since its kernels stay registered.
    let table = unsafe {
        let library = Box::leak(Box::new(libloading::Library::new(library).map_err(message)?));
        checked(library.get::<extern "C" fn() -> *const Functions>("tch_flops_functions").map_err(message)?())?
    };
    FUNCTIONS.get_or_init(|| table);
    Ok(())
}

/// The message of the function that just failed on this thread.
pub(crate) fn last_error() -> String {
    // SAFETY: the text is a thread-local string, unchanged until the next function fails.
    unsafe { (cpp().last_error)().copy() }
}

pub(crate) fn check(succeeded: bool) -> Result<(), String> {
    if succeeded { Ok(()) } else { Err(last_error()) }
}
