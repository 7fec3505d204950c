//! The types that cross between Rust and C++: the mirror of `cpp/boundary.h`.

use std::ffi::c_void;

use tch_flops_core::{Access, NodeId, Tf32};

/// A C++ object that Rust only points at.
pub(crate) type Opaque = c_void;

/// An `at::Tensor`.
#[repr(C)]
pub(crate) struct Tensor([u8; 0]);

#[repr(C)]
#[derive(Debug)]
pub(crate) struct Slice<T> {
    data: *const T,
    size: usize,
}

impl<T> Clone for Slice<T> {
    fn clone(&self) -> Self {
        *self
    }
}
impl<T> Copy for Slice<T> {}

impl<T> Slice<T> {
    pub fn of(items: &[T]) -> Self {
        Self { data: items.as_ptr(), size: items.len() }
    }

    /// # Safety
    /// The items must stay alive and unchanged for `'a`.
    #[inline]
    pub unsafe fn get<'a>(self) -> &'a [T] {
        // SAFETY: C++ gives a null pointer only with a size of 0. The caller answers for the lifetime.
        if self.size == 0 { &[] } else { unsafe { std::slice::from_raw_parts(self.data, self.size) } }
    }
}

pub(crate) type Text = Slice<u8>;

impl Text {
    /// # Safety
    /// The bytes must be alive.
    pub unsafe fn copy(self) -> String {
        // SAFETY: they are copied before this returns.
        String::from_utf8_lossy(unsafe { self.get() }).into_owned()
    }
}

#[repr(u8)]
#[derive(Clone, Copy, Debug)]
#[expect(dead_code, reason = "C++ constructs these")]
pub(crate) enum ValueKind {
    None,
    Int,
    Float,
    Ints,
    Dense,
    Sparse,
    Nested,
    List,
}

#[repr(C)]
#[derive(Debug)]
pub(crate) struct Value {
    pub kind: ValueKind,
    pub dtype: i8,
    pub may_be_marked: bool,
    pub number: i64,
    pub ints: Slice<i64>,
    pub items: Slice<Value>,
    pub tensor: *const Tensor,
}

/// A running node whose thread is 0 is none.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Context {
    pub next_node: NodeId,
    pub running_node: NodeId,
    pub is_recompute: bool,
    pub is_dry_run: bool,
    pub is_optimizer: bool,
}

impl From<Context> for tch_flops_core::Context {
    #[inline]
    fn from(Context { next_node, running_node, is_recompute, is_dry_run, is_optimizer }: Context) -> Self {
        Self {
            next_node,
            running_node: (running_node.thread != 0).then_some(running_node),
            is_recompute,
            is_optimizer,
            is_dry_run,
        }
    }
}

#[repr(C)]
pub(crate) struct Enclosing {
    pub uncast_operands: [*const Tensor; 2],
    pub causal_lengths: [i64; 2],
    /// Of an unfused attention, or null.
    pub mask: *const Tensor,
    pub head_size: i64,
    pub complex_part: u8,
}

#[repr(C)]
pub(crate) struct FinishedCall<'a> {
    /// An `Operator`.
    pub operator: *const Opaque,
    pub arguments: Slice<Value>,
    pub results: Slice<Value>,
    pub context: Context,
    pub first_node: u64,
    pub end_node: u64,
    pub enclosing: &'a Enclosing,
    pub tf32: Tf32,
    /// The CUDA device that ran it, or -1.
    pub gpu: i8,
}

#[repr(C)]
pub(crate) struct TensorUse {
    pub tensor: *const Tensor,
    pub storage: *const Opaque,
    pub storage_bytes: u64,
    pub bytes: u64,
    /// Its type and its index.
    pub device: [i8; 2],
    pub access: Access,
    pub is_trainable_leaf: bool,
    pub is_marked: bool,
}

#[repr(C)]
pub(crate) struct MeasuredOperator {
    /// An `AnyOperator`.
    pub operator: *const Opaque,
    pub has_device_work: bool,
    pub only_views: bool,
}

#[repr(C)]
pub(crate) struct MeasuredCall {
    /// An `AnyOperator`.
    pub operator: *const Opaque,
    pub tensors: Slice<TensorUse>,
    pub counts: Slice<u64>,
    pub context: Context,
    pub first_node: u64,
    pub nanoseconds: u64,
    pub timer: *mut Opaque,
    pub is_grad_enabled: bool,
    pub is_on_shapes_alone: bool,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct WatchedStorage {
    pub storage: *const Opaque,
    pub bytes: u64,
}

impl WatchedStorage {
    pub const FREED: u64 = u64::MAX;
}

/// Which counts see an operator whole. The others see its parts.
#[repr(u8)]
#[derive(Clone, Copy, Debug)]
pub(crate) enum SeenBy {
    None,
    All,
    AllOnMps,
    AllUnlessComposite,
    /// Those with a formula of the user's for it, beside any that already see it.
    WithUserFormula,
}

/// The positions of the two arguments of a product that may be weights, or -1.
#[repr(C)]
pub(crate) struct OperandPositions {
    pub left: i32,
    pub right: i32,
}

/// Where a tensor's elements are. Addresses are identities, never followed; 0 is none.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it")]
pub struct Memory {
    pub tensor: usize,
    /// The tensor that this one is a view of, or itself.
    pub base: usize,
    pub storage: usize,
    pub begin: u64,
    pub bytes: u64,
    pub storage_bytes: u64,
    pub elements: u64,
    pub requires_grad: bool,
    /// Whether a count sees the operators that use it.
    pub is_marked: bool,
}

/// A call that had a marked tensor among its arguments. `changed` are the inputs that it wrote in place.
#[repr(C)]
pub(crate) struct FollowedCall {
    pub inputs: Slice<*const Tensor>,
    pub changed: Slice<*const Tensor>,
    pub results: Slice<*const Tensor>,
    pub combination: tch_flops_core::Combination,
}

/// What tch's `no_grad` and `autocast` set, and do not put back if their closure panics.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Modes {
    pub grad: bool,
    pub cuda_autocast: bool,
    /// While this is above 0, autocast keeps its casts of weights.
    pub autocast_nesting: i32,
}

#[cfg(feature = "linked")]
#[repr(C)]
pub(crate) struct ResultShape {
    pub like: i32,
    pub dtype: i8,
    pub shape: Slice<i64>,
}

/// Why a segment cannot give back its activations, as in C++.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg(feature = "linked")]
#[expect(missing_docs, reason = "the front end words each one")]
pub enum DifferenceKind {
    InputChanged,
    ReadChanged,
    SavedChanged,
    SavedCount,
    SavedShape,
    SavedValues,
    ReturnedCount,
    ReturnedShape,
    ReturnedValues,
    Draws,
    HiddenRandomState,
    MadeByRecompute,
    StateReplaced,
}

/// Why a dry run cannot run an operator.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg(feature = "linked")]
#[expect(missing_docs, reason = "the front end words each one")]
pub enum Refusal {
    Read,
    Write,
    NoShape,
    Save,
    /// A tensor without values was used outside its dry run.
    Outlived,
    /// A number had no value, and was given as NaN. Nothing fails.
    GaveNan,
    /// `tch::autocast` may have found no GPU. Nothing fails.
    MissedAutocast,
}

const _: () = assert!(size_of::<Value>() == 56 && size_of::<Context>() == 40 && size_of::<Enclosing>() == 56);
const _: () = assert!(size_of::<FinishedCall<'_>>() == 112 && size_of::<Memory>() == 64 && size_of::<Modes>() == 8);
const _: () =
    assert!(size_of::<OperandPositions>() == 8 && size_of::<Callbacks>() == 88 && size_of::<FollowedCall>() == 56);
const _: () =
    assert!(size_of::<TensorUse>() == 40 && size_of::<MeasuredCall>() == 112 && size_of::<WatchedStorage>() == 16);
const _: () = assert!(size_of::<MeasuredOperator>() == 16);
#[cfg(feature = "linked")]
const _: () = assert!(size_of::<ResultShape>() == 24 && size_of::<LinkedCallbacks>() == 56);

#[repr(C)]
pub(crate) struct Callbacks {
    pub observe: unsafe extern "C" fn(&FinishedCall<'_>, u64) -> bool,
    pub has_user_formula: unsafe extern "C" fn(*const Opaque, u64) -> bool,
    pub failed: unsafe extern "C" fn(Text),
    pub copied: unsafe extern "C" fn(*const Tensor, *const Tensor),
    pub followed: unsafe extern "C" fn(&FollowedCall) -> bool,
    pub is_computed: unsafe extern "C" fn(*const Tensor) -> bool,
    pub replaced: unsafe extern "C" fn(*const Tensor, *const Tensor),
    pub embedded: unsafe extern "C" fn(*const Tensor),
    pub watch: unsafe extern "C" fn(*const Tensor),
    pub describe_measured: unsafe extern "C" fn(Text, bool, bool) -> MeasuredOperator,
    pub measured: unsafe extern "C" fn(&MeasuredCall),
}

#[cfg(feature = "linked")]
#[repr(C)]
pub(crate) struct LinkedCallbacks {
    pub recompute: unsafe extern "C" fn(*const Opaque, Slice<*const Tensor>, *mut Opaque, *mut Opaque) -> bool,
    pub explain: unsafe extern "C" fn(DifferenceKind, Text, Text, *mut Opaque),
    pub release: unsafe extern "C" fn(*mut Opaque),
    pub shape: unsafe extern "C" fn(*const Opaque, Slice<Value>, *mut Opaque) -> bool,
    pub refuse: unsafe extern "C" fn(Refusal, Text, *mut Opaque),
    pub tap: unsafe extern "C" fn(*const Opaque, bool, Text, Slice<*const Tensor>) -> bool,
    pub skipped: unsafe extern "C" fn(Text),
}

/// A C++ object on the heap, and the export that frees it.
#[derive(Debug)]
pub(crate) struct Owned {
    pointer: std::ptr::NonNull<Opaque>,
    free: unsafe extern "C" fn(*mut Opaque),
}

impl Owned {
    /// # Safety
    /// `pointer` must be null, or an object that nobody else owns and that `free` frees.
    pub unsafe fn new(pointer: *mut Opaque, free: unsafe extern "C" fn(*mut Opaque)) -> Option<Self> {
        Some(Self { pointer: std::ptr::NonNull::new(pointer)?, free })
    }

    pub fn get(&self) -> *const Opaque {
        self.pointer.as_ptr()
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: `new`'s contract, and this runs once.
        unsafe { (self.free)(self.pointer.as_ptr()) }
    }
}

/// An `Owned` object that any thread may read or free: an atomically counted reference.
#[derive(Debug)]
pub(crate) struct AtomicHandle(pub Owned);

// SAFETY: it is only made of weak pointers and shared pointers, whose counts are atomic, of
// device events and of finished counts of masks, which any thread may read.
unsafe impl Send for AtomicHandle {}
// SAFETY: as above, and through `&self` they are only read.
unsafe impl Sync for AtomicHandle {}
