//! Reads the arguments and the results of a call, as C++ describes them.

use std::cell::OnceCell;
use std::hash::{Hash, Hasher};
use std::mem::MaybeUninit;

use rustc_hash::FxHasher;
use tch_flops_core::{CallValues, Layout, TensorInfo, Value};

use crate::ffi::{self, ValueKind};
use crate::scalar_type::dtype;

/// As many as `addmm` has, so that the commonest calls need no allocation.
pub(crate) const FEW_ARGUMENTS: usize = 5;

/// The arguments and the results of a call. All that they point to is alive.
pub(crate) struct RawValues<'a>([&'a [ffi::Value]; 2]);

impl RawValues<'_> {
    /// # Safety
    /// All that the slices point to must outlive the result.
    #[inline(always)]
    pub unsafe fn new(arguments: ffi::Slice<ffi::Value>, results: ffi::Slice<ffi::Value>) -> Self {
        // SAFETY: the caller's contract.
        Self(unsafe { [arguments.get(), results.get()] })
    }
}

impl CallValues for RawValues<'_> {
    #[inline(always)]
    fn read<T>(&self, work: impl FnOnce(&[Value<'_>], &[Value<'_>]) -> T) -> T {
        let [arguments, results] = self.0.map(ffi::Slice::of);
        // SAFETY: this type's invariant.
        unsafe {
            with_values::<FEW_ARGUMENTS, _>(arguments, |arguments| {
                with_values::<1, _>(results, |results| work(arguments, results))
            })
        }
    }
}

impl Hash for RawValues<'_> {
    #[inline(always)]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        // SAFETY: this type's invariant.
        self.0.iter().for_each(|values| unsafe { hash_values(values, hasher) });
    }
}

/// # Safety
/// All that `values` point to must be alive.
#[inline(always)]
unsafe fn hash_values(values: &[ffi::Value], hasher: &mut impl Hasher) {
    for raw in values {
        // SAFETY: the caller's contract.
        match (raw.kind, unsafe { raw.ints.get() }) {
            (ValueKind::Dense, &[rows, columns]) => (raw.dtype, rows, columns).hash(hasher),
            // SAFETY: the caller's contract.
            _ => hasher.write_u64(unsafe { hash_of(raw) }),
        }
    }
}

/// # Safety
/// All that `raw` points to must be alive.
#[inline(never)]
unsafe fn hash_of(raw: &ffi::Value) -> u64 {
    // SAFETY: the caller's contract.
    let (mut hasher, ints, items) = unsafe { (FxHasher::default(), raw.ints.get(), raw.items.get()) };
    // A float may differ in its top bits alone, which a multiplication carries into few others.
    (raw.kind as u8, raw.dtype, raw.number as u32, (raw.number >> u32::BITS) as u32, ints).hash(&mut hasher);
    // SAFETY: the caller's contract covers the items too.
    items.iter().for_each(|item| hasher.write_u64(unsafe { hash_of(item) }));
    hasher.finish()
}

/// Gives `work` what `raw` describes.
///
/// # Safety
/// All that `raw` points to must be alive until this returns.
#[inline(always)]
pub(crate) unsafe fn with_values<const ON_STACK: usize, T>(
    raw: ffi::Slice<ffi::Value>,
    work: impl FnOnce(&[Value<'_>]) -> T,
) -> T {
    let (mut on_stack, on_heap) = ([const { MaybeUninit::uninit() }; ON_STACK], OnceCell::new());
    // SAFETY: the caller's contract.
    let values = unsafe {
        let raw = raw.get();
        read_into(&mut on_stack, raw).unwrap_or_else(|| {
            std::hint::cold_path();
            on_heap.get_or_init(|| values(raw))
        })
    };
    work(values)
}

/// `None` if the values do not fit, or if one is a list. Only a list owns memory, so these need no drop.
///
/// # Safety
/// All that `raw` points to must be alive for `'a`.
#[inline(always)]
unsafe fn read_into<'s, 'a>(slots: &'s mut [MaybeUninit<Value<'a>>], raw: &[ffi::Value]) -> Option<&'s [Value<'a>]> {
    let slots = slots.get_mut(..raw.len())?;
    for (slot, raw) in slots.iter_mut().zip(raw) {
        // SAFETY: the caller's contract.
        unsafe {
            match raw.kind {
                // Most values are dense tensors, so only the code for those is inlined.
                ValueKind::Dense => slot.write(Value::dense(raw.ints.get(), dtype(raw.dtype))),
                ValueKind::List => return None,
                _ => slot.write(value(raw)),
            };
        }
    }
    // SAFETY: every slot was written.
    Some(unsafe { std::slice::from_raw_parts(slots.as_ptr().cast(), slots.len()) })
}

/// # Safety
/// All that `raw` points to must be alive for `'a`.
#[inline(never)]
unsafe fn value<'a>(raw: &ffi::Value) -> Value<'a> {
    // SAFETY: the caller's contract.
    let ints = unsafe { raw.ints.get() };
    let tensor = |layout| Value::Tensor(TensorInfo { shape: ints, dtype: dtype(raw.dtype), layout });
    match raw.kind {
        ValueKind::None => Value::None,
        ValueKind::Int => Value::Int(raw.number),
        ValueKind::Float => Value::Float(f64::from_bits(raw.number as u64)),
        ValueKind::Ints => Value::Ints(ints),
        // SAFETY: the caller's contract covers the items too.
        ValueKind::List => Value::List(unsafe { values(raw.items.get()) }),
        ValueKind::Dense => tensor(Layout::Dense),
        ValueKind::Nested => tensor(Layout::Nested { dims: raw.number as usize }),
        ValueKind::Sparse => {
            // SAFETY: as for a list.
            let pattern = match unsafe { values(raw.items.get()) }[..] {
                [Value::Ints(rows), Value::Ints(columns)] => Some((rows, columns)),
                _ => None,
            };
            tensor(Layout::Sparse { stored: raw.number, pattern })
        }
    }
}

/// # Safety
/// All that `raw` points to must be alive for `'a`.
#[inline(never)]
unsafe fn values<'a>(raw: &[ffi::Value]) -> Vec<Value<'a>> {
    // SAFETY: the caller's contract.
    raw.iter().map(|raw| unsafe { value(raw) }).collect()
}
