//! A run's confinement, from before its program starts until its tree is empty.

use std::borrow::Cow;
use std::collections::BTreeSet;

use crate::inherited;
use crate::runner::context::RunnerContext;
use crate::runner::work::Work;
use crate::sandbox::denials::{self, Denials};
use crate::sandbox::network::proxy::Proxy;
use crate::sandbox::{self, Confinement, variables};
use crate::status::{Denial, DenialKind, Outcome, Tally};
use crate::store::output::{self, Stored};
use crate::store::record::{ATTEMPT_BYTES, Ended, Event, clip};
use crate::sys::file;
use crate::sys::poll::Poll;

const LAST_OUTPUT_BYTES: u64 = 8192;
/// A batch's journal keeps room for the results of its other tasks too.
const ATTEMPTS_IN_A_JOURNAL: u64 = 512;
/// In lower case: `EACCES` and `EPERM`, as C, Node and Python's tools word them.
const REFUSALS: [&str; 5] =
    ["permission denied", "operation not permitted", "eacces", "eperm", "permissionerror"];
/// In lower case: what git prints when it cannot sign with GnuPG or with SSH.
const UNSIGNED: [&str; 4] = [
    "failed to sign the data",
    "couldn't load public key",
    "couldn't get agent socket",
    "no private key found",
];

/// Sets `runner.confinement` for this work. The error says why the work cannot be started.
#[inline(never)]
pub fn prepare(runner: &mut RunnerContext, work: &Work) -> Result<(), String> {
    let spec = work.spec;
    if runner.confinement.as_ref().is_some_and(|kept| kept.fits(spec)) {
        return Ok(());
    }

    // The temporary directory is reused. A new one may need a link in `/tmp`, and that change
    // could outdate the rules for every task.
    let scratch = runner.confinement.take().and_then(Confinement::into_scratch);
    if spec.is_confined() {
        let made = Confinement::new(spec, work.environment, &runner.home, scratch);
        runner.confinement = Some(made.map_err(|why| format!("cannot set up the sandbox: {why}"))?);
    }
    Ok(())
}

/// The variables that the work inherits. Call it after [`prepare`].
pub fn inherited<'a>(runner: &RunnerContext, work: &Work<'a>) -> Cow<'a, [u8]> {
    if !work.spec.is_sandboxed() {
        return Cow::Borrowed(work.environment);
    }
    let own = runner.confinement.as_ref().map_or(&[][..], Confinement::variables);
    Cow::Owned(variables::inherited(work.spec, work.environment, own))
}

/// Warns of the variables that the command names and the caller has, and the sandbox lacks.
fn about_withheld_variables(confinement: &Confinement, work: &Work) -> Option<String> {
    let is_set = |block, name: &str| inherited::values(block).contains_key(name.as_bytes());
    let withheld: BTreeSet<_> = inherited::names_not_given(work.spec)
        .filter(|name| work.spec.is_sandboxed() && !variables::passes(work.spec, name.as_bytes()))
        .filter(|name| is_set(work.environment, name) && !is_set(confinement.variables(), name))
        .collect();
    let names = clip(&Vec::from_iter(withheld).join(", "));
    (!names.is_empty())
        .then(|| format!("A sandbox does not inherit {names}. To pass one, name it in pass_env."))
}

/// The warnings that are already known when the program starts.
pub fn warnings(runner: &RunnerContext, work: &Work) -> Vec<String> {
    let Some(confinement) = &runner.confinement else { return Vec::new() };
    let mut warnings = confinement.warnings.clone();
    warnings.extend(about_withheld_variables(confinement, work));
    if let Some(number) = work.attachments.withheld.first() {
        warnings.push(format!("Descriptor {number} was closed: a sandbox inherits only pipes."));
    }
    warnings
}

/// The label is ready when [`attend`] has something to do.
pub fn watch<Label: Copy>(runner: &RunnerContext, poll: &mut Poll<Label>, label: Label) {
    if let Some(denials) = denials(runner) {
        poll.readable(label, denials);
    }
    if let Some(proxy) = proxy(runner) {
        proxy.watch(poll, label);
    }
}

pub fn attend(runner: &RunnerContext, work: &mut Work) {
    if let Some((proxy, denials)) = proxy(runner).zip(denials(runner)) {
        proxy.attend(denials, runner.args.keeper_args.whole_tree);
    }
    record_denials(runner, work);
}

fn proxy(runner: &RunnerContext) -> Option<&Proxy> {
    runner.confinement.as_ref()?.proxy()
}

fn denials(runner: &RunnerContext) -> Option<&Denials> {
    Some(runner.confinement.as_ref()?.broker()?.denials())
}

/// Stores what the sandbox has refused so far, so that the status shows it while the work runs.
fn record_denials(runner: &RunnerContext, work: &mut Work) {
    if let Some(denied) = denials(runner).and_then(Denials::take_news)
        && has_room_for(work, &denied)
    {
        let _ = work.record(Event::Denied(denied));
        runner.bells.state_changed();
    }
}

/// The room that was set aside for the final status must not go to these.
fn has_room_for(work: &Work, denied: &[Denial]) -> bool {
    let bytes = serde_json::to_vec(denied).map_or(0, |json| json.len() as u64);
    let attempts = if work.row.address.task.is_some() { ATTEMPTS_IN_A_JOURNAL } else { 2 };
    let reserve = |end| file::reserve(work.log, end, bytes + attempts * ATTEMPT_BYTES);
    work.log.metadata().and_then(|found| reserve(found.len())).is_ok()
}

/// Adds the confinement's warnings to an ending, and removes the temporary directory. The directory
/// stays if leftovers were kept, or if it is empty and the batch's next task can use it.
pub fn conclude(runner: &mut RunnerContext, work: &Work, ended: &mut Ended) {
    if let Some((proxy, denials)) = proxy(runner).zip(denials(runner)) {
        proxy.collect(denials);
    }
    let denied = denials(runner).map(Denials::take_all).unwrap_or_default();
    ended.warnings.extend(denials::warnings(&denied));
    ended.warnings.extend(about_unix_sockets(&denied));
    if !denied.is_empty() && has_room_for(work, &denied) {
        ended.denied = denied;
    }

    if ended.tally() == Tally::Failed {
        explain_failure(runner, work, ended);
    }
    let Some(confinement) = &runner.confinement else { return };
    if ended.usage.is_some() {
        ended.warnings.extend(warnings(runner, work));
    }

    let serves_again = work.row.address.task.is_some() && ended.tree_clean;
    if ended.leftovers_run_id.is_none() && !(serves_again && confinement.is_unused()) {
        runner.confinement = None;
    }
}

fn about_unix_sockets(denied: &[Denial]) -> Option<String> {
    let is_socket = |it: &Denial| it.kind == DenialKind::Connect && it.what.starts_with(['/', '@']);
    let cause = "Without the kernel's module unix_diag, a sandbox cannot tell its own Unix sockets \
                 from others, and refuses both.";
    (denied.iter().any(is_socket) && !sandbox::knows_unix_listeners()).then(|| cause.to_owned())
}

fn explain_failure(runner: &RunnerContext, work: &Work, ended: &mut Ended) {
    if let Some(limit) = work.spec.max_file_mb {
        let reason = format!("max_file_mb: a file reached the limit of {limit} MiB");
        if ended.error.is_none() && ended.signal.as_deref() == Some("SIGXFSZ") {
            ended.outcome = Outcome::Limit;
            ended.error = Some(reason);
        } else if ended.exit_code == Some(128 + libc::SIGXFSZ)
            || has_printed(runner, work, ended, &["file too large", "file size limit"])
        {
            ended.warnings.push(format!("A guess at why it failed, from {reason}."));
        }
    }

    let has_faulted =
        ended.signal.as_deref() == Some("SIGSEGV") || ended.exit_code == Some(128 + libc::SIGSEGV);
    if let Some(limit) = work.spec.max_stack_mb.filter(|_| has_faulted) {
        let reason = format!("max_stack_mb: its stack may have outgrown {limit} MiB");
        ended.warnings.push(format!("A guess at why it failed, from {reason}."));
    }

    if !work.spec.is_sandboxed() {
        return;
    }
    if has_printed(runner, work, ended, &UNSIGNED) {
        let advice = "A sandbox cannot reach your signing keys or their agent. Commit with \
                      --no-gpg-sign, or with sandbox false.";
        ended.warnings.push(advice.to_owned());
    } else if ended.denied.is_empty()
        && (ended.errno == Some(libc::EACCES) || has_printed(runner, work, ended, &REFUSALS))
    {
        ended.warnings.extend(runner.confinement.as_ref().and_then(Confinement::guess_at_refusal));
    }
}

fn has_printed(runner: &RunnerContext, work: &Work, ended: &Ended, phrases: &[&str]) -> bool {
    let Some(usage) = &ended.usage else { return false };
    (0..2).filter(|&stream| usage.kept[stream] > 0).any(|stream| {
        let address = &work.row.address;
        let path = output::stream_path(&runner.home, address, &runner.seat, stream);
        let stored = Stored::open(&path, work.outputs[stream].base, address).unwrap_or_default();
        let (from, mut tail) = (stored.end().saturating_sub(LAST_OUTPUT_BYTES), Vec::new());
        let _ = stored.read(from, LAST_OUTPUT_BYTES as usize, &mut tail);

        let text = String::from_utf8_lossy(&tail).to_lowercase();
        phrases.iter().any(|phrase| text.contains(phrase))
    })
}
