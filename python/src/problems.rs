//! The ways in which a count in Python may have missed work.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use tch_flops_report::ProblemKind;

use crate::call_tree::CallTree;
use crate::sites::without_site_marks;
use crate::tracker::Tracker;

/// A problem names this many compiled modules, and counts the rest.
const MOST_NAMED_MODULES: usize = 8;

const MISSED_A_THREAD: &str = "a module of the model ran on another thread, and its work there is not counted; count \
    in that thread too and merge the reports, or use DistributedDataParallel in place of DataParallel";
const MISSED_MODULES: &str = "another thread compiled while the count ran, and the modules that ran meanwhile are \
    charged to their callers; count a step after the compiling is over";

/// Each message gives the fact and the fix.
pub fn problems_of(tracker: &Tracker, tree: &CallTree) -> Vec<(ProblemKind, String)> {
    let flags = [(&tracker.has_missed_a_thread, MISSED_A_THREAD), (&tracker.has_missed_modules, MISSED_MODULES)];
    let raised = flags.into_iter().filter(|(flag, _)| flag.load(Ordering::Relaxed));
    let compiled = compiled_message(&tree.compiled_paths()).map(|message| (ProblemKind::Compiled, message));
    raised.map(|(_, message)| (ProblemKind::OtherThread, message.into())).chain(compiled).collect()
}

fn compiled_message(paths: &[Arc<str>]) -> Option<String> {
    let quoted =
        |path: &Arc<str>| if path.is_empty() { "the root".into() } else { format!("`{}`", without_site_marks(path)) };
    let mut names: Vec<_> = paths.iter().take(MOST_NAMED_MODULES).map(quoted).collect();
    names.extend((paths.len() > MOST_NAMED_MODULES).then(|| format!("{} more", paths.len() - MOST_NAMED_MODULES)));
    (!paths.is_empty()).then(|| {
        format!(
            "compiled code ran in {}: modules inside it have no rows, its recompute shows as backward (and compiled \
             autograd as forward), and whatever the compiler fused or replays as CUDA graphs is missing; for exact \
             figures count with `eager=True`",
            names.join(", ")
        )
    })
}
