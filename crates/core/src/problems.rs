//! What is worth saying about a finished count.

use tch_flops_report::build::{self, MAX_DEPTH};
use tch_flops_report::text::quantity;
use tch_flops_report::words::words;
use tch_flops_report::{Location, ProblemKind, Report};

use crate::state::CountState;
use crate::weight_names::{SignOfUse, WeightNames};

pub(crate) fn add(report: &mut Report, state: &CountState, names: Option<&WeightNames>, started_at: Location) {
    let saw_nothing = report.uncounted().is_empty() && report.rows().iter().all(|row| row.operators().is_empty());
    let has_measured_work = report.rows().iter().any(|row| !row.measured_operators().is_empty());
    let report_lacks_optimizer = report.optimizer_operators().is_empty();
    // `format!` would grow its string, and freeing such a block makes glibc tidy all that libtorch has freed.
    let mut add = |kind, fact: &str, fix: &str, at| build::add_problem(report, kind, [fact, fix].join("; "), Some(at));
    let orphans = state.placer.calls_without_forward;
    if orphans > 0 {
        let (operators, they_are) = (quantity(orphans, "operator"), if orphans == 1 { "it is" } else { "they are" });
        let fact = format!("backward ran {operators} whose forward was not counted, so {they_are} charged to the root");
        add(ProblemKind::ForwardNotCounted, &fact, words().count_the_forward, started_at);
    }
    // A step with no FLOPs may still have time and memory worth knowing.
    if saw_nothing && !has_measured_work && report_lacks_optimizer {
        let fact = "nothing was counted: no matmul, convolution, attention or RNN ran";
        let fix = words().run_inside_the_count;
        add(ProblemKind::NothingCounted, fact, fix, started_at);
    } else if let Some(names) = names.filter(|_| !saw_nothing && !state.placer.has_used_a_weight() && orphans == 0)
        && let Some((fact, fix)) = unused_names(names, state.sign_of_use)
    {
        add(ProblemKind::NamesUnused, &fact, &fix, names.given_at);
    }
    if state.has_forward_in_optimizer {
        let fact = "backward went through products that ran inside `optimizer_step`, so the model's forward is too low";
        add(ProblemKind::ForwardInOptimizer, fact, "run the forward pass before `optimizer_step`", started_at);
    }
    if state.masks.has_unread {
        let fact = "an attention's mask could not be read, so that attention is charged as if it had none";
        let fix = "count real tensors, outside CUDA graphs, with the mask given to `scaled_dot_product_attention`";
        add(ProblemKind::UnreadMask, fact, fix, started_at);
    }
    if let Some(at) = state.empty_scope {
        let fact = "a scope has an empty name, so its work is in the row around it";
        add(ProblemKind::EmptyName, fact, "give it a name", at);
    }
    for &at in names.iter().flat_map(|names| &names.empty_names_at) {
        let fact = "a prefix or a tensor has an empty name, so it adds no row";
        add(ProblemKind::EmptyName, fact, "give it a name", at);
    }
    if state.placer.rows().was_cut {
        let fact = format!("a path is more than {MAX_DEPTH} levels deep, so deeper work is charged at that level");
        add(ProblemKind::TooDeep, &fact, "close each scope before the next step opens its own", started_at);
    }
    for (kind, message) in &state.other_problems {
        build::add_problem(report, *kind, message.clone(), Some(started_at));
    }
}

/// The fact and the fix, when no counted operator has used a named weight. `None` if only buffers have names.
fn unused_names(names: &WeightNames, sign: SignOfUse) -> Option<(String, String)> {
    const IF_COMPUTED_EARLIER: &str = "if its layers use tensors that were computed from the weights before the \
        count, compute those inside it, or put a scope around each layer";
    let fact = match names.weights.iter().filter(|(weight, _)| !weight.is_never_a_parameter).count() {
        0 if names.len() > 0 => return None,
        0 => return Some(("there were no weights to name".into(), names.how_to_name.into())),
        1 => "the one named weight was not used".to_owned(),
        many => format!("none of the {many} named weights was used"),
    };
    Some(match sign {
        SignOfUse::None => (fact, names.how_to_name.into()),
        SignOfUse::Possible => (fact, format!("{IF_COMPUTED_EARLIER}; if not, {}", names.how_to_name)),
        SignOfUse::Certain => {
            ("the model used its named weights, but in no counted operator".into(), IF_COMPUTED_EARLIER.into())
        }
    })
}

pub(crate) fn add_observer_failure(report: &mut Report, message: &str, started_at: Location) {
    let message = format!(
        "tch-flops caught a failure while it observed an operator, so the figures may be too low; unless your own \
         code raised it, report it as a bug in tch-flops. It said: {message}"
    );
    build::add_problem(report, ProblemKind::ObserverFailed, message, Some(started_at));
}
