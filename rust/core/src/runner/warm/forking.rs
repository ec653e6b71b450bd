//! From a task to a fork of the right template, or to the reason for a cold start.

use std::ffi::{CStr, CString};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use super::importing::{self, Setback};
use super::invocation::{Invocation, Source};
use super::needs::{Interpreter, Needs};
use super::template::Message;
use super::templates::{Entry, Template, Templates};
use crate::os_text::OsText;
use crate::protocol::Report;
use crate::runner::context::RunnerContext;
use crate::runner::ending::conclusion::Conclusion;
use crate::runner::ending::tree::Tree;
use crate::runner::io::streams::Streams;
use crate::runner::start::program;
use crate::runner::work::Work;
use crate::sandbox::Confinement;
use crate::spec::Stdin;
use crate::status::Outcome;
use crate::store::record::{Ended, clip};
use crate::sys::aside;
use crate::sys::kill::{self, Refusals, Round};
use crate::sys::reap::{self, Reaped};
use crate::sys::signal::Child;

/// A template is started again if its imports have read a variable that it was not given.
const MAX_STARTS: usize = 3;

/// How a task of a warm batch is to start.
pub enum Plan {
    /// From the first of the runner's templates, with this request.
    Warm(Vec<u8>),
    /// For this reason.
    Cold(String),
}

fn templates(runner: &mut RunnerContext) -> &mut Templates {
    runner.templates.as_mut().expect("only a warm batch gets here")
}

/// Finds or starts the task's template. None means that the batch is not warm, and an error that
/// the task has ended without starting. Call it once the confinement is ready.
pub fn plan(
    runner: &mut RunnerContext,
    work: &mut Work,
    inherited: &[u8],
) -> Result<Option<Plan>, Box<Conclusion>> {
    let confinement = runner.confinement.as_ref().map(|it| it.number);
    let Some(kept) = &mut runner.templates else { return Ok(None) };
    kept.drop_outdated(confinement);

    let plan = find_template(runner, work, inherited)?;
    let kept = templates(runner);
    let has_template = !kept.entries.is_empty();
    if kept.reported < Some(has_template) {
        kept.reported = Some(has_template);
        runner.report(&Report::Planned { has_template });
    }
    Ok(Some(plan))
}

fn find_template(
    runner: &mut RunnerContext,
    work: &mut Work,
    inherited: &[u8],
) -> Result<Plan, Box<Conclusion>> {
    let (needs, invocation, argv) = match survey(runner, work, inherited) {
        Ok(found) => found,
        Err(reason) => return Ok(Plan::Cold(reason)),
    };
    if !templates(runner).choose(&needs) {
        let added = add_template(runner, work, &needs);
        let is_clean = end_strays();
        let unstarted = |outcome, error| {
            let ended = Ended { tree_clean: is_clean, ..Ended::unstarted(outcome, error) };
            Err(Box::new(Conclusion { has_unkillable: !is_clean, ..ended.into() }))
        };
        match added {
            Err(Setback::Stopped) => return unstarted(Outcome::Stopped, None),
            _ if !is_clean => {
                let error = "preload: the imports left a process that could not be ended";
                return unstarted(Outcome::ExecFailed, Some(error.to_owned()));
            }
            Err(Setback::ImportFailed(reason)) => {
                let error = format!("preload: {reason}");
                templates(runner).failure = Some(error.clone());
                return unstarted(Outcome::ExecFailed, Some(error));
            }
            Err(Setback::Unfit(reason) | Setback::Passing(reason)) => {
                return Ok(Plan::Cold(reason));
            }
            Ok(()) => {}
        }
    }

    let Entry { terms, template } = &mut templates(runner).entries[0];
    Ok(match template.as_mut().map(|it| it.shadows.find(&needs.first_directory)) {
        Err(reason) => Plan::Cold(reason.clone()),
        Ok(Some(name)) => Plan::Cold(format!("its own {} shadows a loaded module", clip(&name))),
        Ok(None) => Plan::Warm(request(&needs, &invocation, &argv, needs.additions_to(terms))),
    })
}

/// The error says why the task cannot be warm.
fn survey(
    runner: &RunnerContext,
    work: &Work,
    inherited: &[u8],
) -> Result<(Needs, Invocation, Vec<CString>), String> {
    let spec = work.spec;
    if !runner.args.keeper_args.whole_tree {
        return Err("this system has no subreapers".to_owned());
    }
    if spec.stdin == Some(Stdin::Pty) {
        return Err("it has a terminal".to_owned());
    }

    let copy = |command: &program::Command| {
        let directory = OsText(command.directory.to_bytes().to_vec()).as_path().to_owned();
        let environment: Vec<CString> = command.environment.iter().map(|&it| it.into()).collect();
        Ok((directory.join(command.program), command.argv.to_vec(), environment, directory))
    };
    let (program, argv, environment, directory) =
        program::resolve(spec, inherited, runner, copy)
            .map_err(|_| "its command cannot be read".to_owned())?;
    let invocation = Invocation::of(&program, &argv).map_err(|reason| match &spec.argv {
        None if program.ends_with("bash") || program.ends_with("sh") => {
            "its command needs a shell; give python and its arguments as argv".to_owned()
        }
        _ => reason,
    })?;

    let name = argv.first().map(|word| word.to_bytes().to_vec());
    let scratch_parent = runner.confinement.as_ref().and_then(Confinement::scratch_parent);
    let needs = Needs {
        interpreter: Interpreter {
            program,
            words: name.into_iter().chain(invocation.flags.iter().cloned()).collect(),
            confinement: runner.confinement.as_ref().map(|it| it.number),
            max_file_bytes: spec.max_file_bytes(),
            max_stack_bytes: spec.max_stack_bytes(),
        },
        first_directory: invocation.first_directory(&argv, &directory)?,
        scratch: spec.scratch().then(|| directory.clone()),
        scratch_parent: scratch_parent.map(|parent| parent.path().to_owned()),
        directory,
        environment,
    };
    Ok((needs, invocation, argv))
}

/// On success the first entry is the task's, though it may say that the task must start cold.
fn add_template(runner: &mut RunnerContext, work: &mut Work, needs: &Needs) -> Result<(), Setback> {
    if templates(runner).has_fleeting_confinements() {
        let reason = "each task needs a new sandbox, as when their rules differ or they use /tmp or /dev/shm";
        return Err(Setback::Passing(reason.to_owned()));
    }

    let spec = work.spec;
    for _ in 0..MAX_STARTS {
        let kept = templates(runner);
        let is_own = |entry: &CStr| {
            !kept.of_batch.contains(entry.to_bytes())
                && spec.variables().any(|given| given.0 == entry.to_bytes())
        };
        let mut terms = needs.terms(&kept.early, is_own);
        if !kept.make_room(&terms) {
            let reason = "too many tasks differ in their Python, its flags or its variables";
            return Err(Setback::Passing(reason.to_owned()));
        }

        kept.is_broker_ready = false;
        let started = importing::start(runner, work, needs, &mut terms);
        let kept = templates(runner);
        let template = match started {
            Ok(_) | Err(Setback::ImportFailed(_)) if !needs.are_met_by(&terms, &kept.early) => {
                drop(started);
                end_strays();
                continue;
            }
            Ok(template) => Ok(template),
            Err(Setback::Unfit(reason)) => Err(reason),
            Err(setback) => return Err(setback),
        };
        kept.entries.insert(0, Entry { terms, template });
        return Ok(());
    }
    Err(Setback::Passing("the imports keep reading more of its own variables".to_owned()))
}

/// What `take_request` in `template.py` reads.
fn request<'a>(
    needs: &Needs,
    invocation: &Invocation,
    argv: &'a [CString],
    variables: impl Iterator<Item = &'a CString>,
) -> Vec<u8> {
    let first_path = match invocation.source {
        Source::Script | Source::Module => needs.first_directory.as_os_str().as_encoded_bytes(),
        Source::Command | Source::Stdin => b"",
    };
    let counts = [invocation.position, argv.len()].map(|count| count.to_string());
    let directory = needs.directory.as_os_str().as_encoded_bytes();

    let mut fields = vec![invocation.source.word().as_bytes(), directory, first_path];
    fields.extend(counts.iter().map(String::as_bytes));
    fields.extend(argv.iter().chain(variables).map(|word| word.to_bytes()));
    fields.join(&0)
}

/// None means that the plan is, or has become, a cold start. Nothing of the task has run then.
pub fn fork(runner: &mut RunnerContext, plan: &mut Plan, streams: &Streams) -> Option<Tree> {
    let Plan::Warm(request) = plan else { return None };
    if !templates(runner).is_broker_ready {
        renew_broker(runner);
    }
    let (stdio, kept) = (streams.far_ends(&runner.null), runner.templates.as_mut()?);
    let Ok(Template { lines, fence, inheritance, .. }) = &mut kept.entries[0].template else {
        unreachable!("a warm plan has a template")
    };

    let descriptors: Vec<_> = stdio.into_iter().chain(fence.as_ref().map(AsFd::as_fd)).collect();
    let reason = match lines.fork(request, &descriptors) {
        Ok(Message::Started(pid)) if reap::is_child(pid) && !aside::contains(pid) => {
            let leader = Child::new(pid).expect("our child is not init");
            let mut tree = Tree::new(leader, true);
            tree.inheritance = *inheritance;
            return Some(tree);
        }
        Ok(Message::Unfit(reason)) => reason,
        _ => {
            kept.entries.remove(0);
            "its template was ended, or could not fork".to_owned()
        }
    };
    end_strays();
    *plan = Plan::Cold(reason);
    None
}

/// Has the broker answer the first template's forks, and forget what it held for the last one.
fn renew_broker(runner: &mut RunnerContext) {
    let Some(kept) = &mut runner.templates else { return };
    let template = kept.entries.first().and_then(|entry| entry.template.as_ref().ok());
    let broker = runner.confinement.as_ref().and_then(Confinement::broker);
    if let Some((broker, listener)) = broker.zip(template.and_then(|it| it.listener.as_ref())) {
        kept.is_broker_ready = broker.serve_anew(listener);
    }
}

/// Call it when a task of a warm batch has ended, and its confinement has been concluded.
pub fn conclude(runner: &mut RunnerContext, plan: Plan, conclusion: &mut Conclusion) {
    templates(runner).is_broker_ready = false;
    if conclusion.handover.is_some() {
        // This runner takes no other task, and the leftovers may last long after the batch.
        templates(runner).entries.clear();
    }
    match plan {
        Plan::Warm(_) => renew_broker(runner),
        Plan::Cold(reason) => {
            conclusion.ended.cold = conclusion.ended.usage.is_some().then(|| clip(&reason));
        }
    }
}

/// Kills whatever the imports, or a fork that gave up, have left. It is called only while no task
/// runs. Returns whether all of it has gone.
fn end_strays() -> bool {
    const MAX_KILL_TIME: Duration = Duration::from_secs(5);

    let (mut refusals, began) = (Refusals::default(), Instant::now());
    loop {
        match reap::reap_one() {
            Reaped::Child { .. } => continue,
            Reaped::NoChildren => return true,
            Reaped::NotYet if aside::are_all_that_is_left() => return true,
            Reaped::NotYet => {}
        }
        let round = kill::round(|_| false, |_| {});
        if refusals.have_lasted(round != Round::Killed) || began.elapsed() > MAX_KILL_TIME {
            return false;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}
