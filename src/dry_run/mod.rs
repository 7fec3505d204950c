//! Runs unchanged tch code on shapes alone.

mod shapes;

use std::cell::RefCell;
use std::panic::resume_unwind;

use crate::Error;
use crate::hierarchy::OpenScopes;
use crate::op::Location;
use crate::sys::{self, DryRun, DryRunHooks, Refusal};
use crate::util::{panic_message, printable};

/// How libtorch refuses tch's direct copy out of a tensor, which no operator announces.
const DIRECT_READ: &str = "Cannot access data pointer";
const OPENING: &str = "a dry run cannot ";

static HOOKS: DryRunHooks = DryRunHooks { shape_function: shapes::function, refused };

thread_local! {
    /// The operator and the message of the last refusal on this thread.
    static LAST_REFUSAL: RefCell<Option<(String, String)>> = const { RefCell::new(None) };
}

/// Runs `work` on shapes alone: its tensors take no memory, and no arithmetic is done.
///
/// Build the model and count a step inside it. Any device may be asked for. Other threads run for real, and so
/// does this one afterwards. A real tensor from outside may be used, and is never changed. Do not save
/// weights inside it: `VarStore::save` would overwrite its file with one that has no values.
///
/// ```
/// use tch::{Device, Kind, Tensor, nn, nn::Module};
///
/// let report = tch_flops::dry_run(|| {
///     let vs = nn::VarStore::new(Device::Cuda(0));
///     let fc = nn::linear(vs.root() / "fc", 1 << 20, 1 << 20, Default::default()); // 4 TB
///     let x = Tensor::ones([8, 1 << 20], (Kind::Float, vs.device()));
///     tch_flops::FlopCounter::new().with_names(&vs).count(|| fc.forward(&x)).map(|(_, report)| report)
/// })??;
/// assert_eq!(report.total().forward, 2 * 8 << 40);
/// # Ok::<(), tch_flops::Error>(())
/// ```
///
/// # Errors
/// `work` panicked because it read a value, wrote to a real tensor, or ran an operator whose shapes are not
/// known. tch's `f_` functions return the same message as their own error. Any other panic goes on.
#[track_caller]
pub fn dry_run<T>(work: impl FnOnce() -> T) -> Result<T, Error> {
    run(false, Location::caller(), work)
}

/// With `owns_real_tensors`, a write to a real tensor is dropped, since nobody will look at it.
pub(crate) fn run<T>(owns_real_tensors: bool, at: Location, work: impl FnOnce() -> T) -> Result<T, Error> {
    let outcome = DryRun::around(&HOOKS, owns_real_tensors, || sys::catch_panic(work)).map_err(Error::libtorch)?;
    let last = LAST_REFUSAL.take();
    outcome.map_err(|panic| {
        let said = panic_message(&*panic);
        let (operator, message) = match (last, said.split_once(OPENING)) {
            (Some(refusal), Some(_)) if refusal.0 != COPY => refusal,
            // Refused on one of libtorch's threads.
            (_, Some((_, rest))) => (
                rest.split('`').nth(1).unwrap_or("").into(),
                format!("{OPENING}{}", rest.split(['"', '\\']).next().unwrap_or(rest)),
            ),
            (last, None) if said.contains(DIRECT_READ) => last
                .filter(|(operator, _)| operator == COPY)
                .unwrap_or_else(|| (COPY.into(), describe(Refusal::Read, COPY))),
            (_, None) => resume_unwind(panic),
        };
        Error::DryRun { operator, message, at }
    })
}

const COPY: &str = "copy_data";

fn refused(refusal: Refusal, operator: &str) -> String {
    let message = describe(refusal, operator);
    LAST_REFUSAL.set(Some((operator.into(), message.clone())));
    message
}

fn describe(refusal: Refusal, operator: &str) -> String {
    let (scopes, mut last_row) = (OpenScopes::now().path(), None);
    sys::each_sink(|sink| last_row = sink.last_row());
    let place = match last_row {
        _ if !scopes.is_empty() => format!("in `{}`", printable(&scopes)),
        Some(row) => format!("after `{}`", printable(&row)),
        None => "in the root".into(),
    };
    let why = match refusal {
        Refusal::Read => {
            "it needs values, and a dry run has only shapes; skip that read here, or use a fixed size in its place"
        }
        Refusal::Write => {
            "it would write to a real tensor from outside; build the model and its optimiser inside the dry run"
        }
        Refusal::NoShape => {
            "the shape of its result is not known; put `Tensor::empty` of that shape in its place, or count a small real run"
        }
    };
    format!("{OPENING}run `{operator}` {place}: {why}")
}
