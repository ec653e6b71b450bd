//! One attempt: waiting for a slot, and starting its program in its session and its sandbox.

use std::time::Instant;

use super::{advice, confining, gate, program, scratch};
use crate::runner::context::RunnerContext;
use crate::runner::ending::conclusion::Conclusion;
use crate::runner::ending::supervise::until_empty;
use crate::runner::ending::tree::Tree;
use crate::runner::io::streams::Streams;
use crate::runner::session::Session;
use crate::runner::warm::forking::{self, Plan};
use crate::runner::work::{Milestone, Work};
use crate::status::{Outcome, now_us};
use crate::store::record::{self, Ended, Started};
use crate::store::roster::Activity;

/// Carries one attempt from the queue to its end. `reached` is told of each milestone.
pub fn carry_out(
    runner: &mut RunnerContext,
    work: &mut Work,
    reached: &mut dyn FnMut(&RunnerContext, Milestone),
) -> Conclusion {
    if work.spec.ends_with_owner() && runner.owner_is_gone() {
        return Ended::unstarted(Outcome::Stopped, None).into();
    }

    // A single run's owner has been watched since the run was accepted.
    if work.row.address.task.is_some() {
        match runner.follow_named_owner(work.spec) {
            Ok(true) => {}
            Ok(false) => {
                let reason = work.spec.missing_owner().message;
                return Ended::unstarted(Outcome::Stopped, Some(reason)).into();
            }
            Err(error) => return Ended::unstarted(Outcome::ExecFailed, Some(error.message)).into(),
        }
    }

    if work.row.activity == Activity::Queued
        && let Some(ended) = gate::wait_turn(runner, work, reached)
    {
        return ended.into();
    }
    run(runner, work, reached)
}

fn run(
    runner: &mut RunnerContext,
    work: &mut Work,
    reached: &mut dyn FnMut(&RunnerContext, Milestone),
) -> Conclusion {
    let prepared = confining::prepare(runner, work).and_then(|()| scratch::prepare(runner, work));
    if let Err(message) = prepared {
        return Ended::unstarted(Outcome::ExecFailed, Some(message)).into();
    }

    let inherited = confining::inherited(runner, work);
    let mut session = match Session::open(&runner.home, work.spec, work.attempt, &inherited) {
        Ok(session) => session,
        Err(cause) => {
            scratch::remove(runner);
            runner.confinement = None;
            let message = format!("cannot open its session: {cause}");
            return Ended::unstarted(Outcome::ExecFailed, Some(message)).into();
        }
    };

    let (plan, mut conclusion) = match forking::plan(runner, work, &inherited) {
        Ok(mut plan) => {
            let (session, planned) = (session.as_deref_mut(), plan.as_mut());
            let conclusion = start_and_follow(runner, work, &inherited, session, planned, reached);
            (plan, conclusion)
        }
        Err(unstarted) => (None, *unstarted),
    };
    scratch::conclude(runner, work, &mut conclusion.ended);
    confining::conclude(runner, work, &mut conclusion.ended);
    if let Some(plan) = plan {
        forking::conclude(runner, plan, &mut conclusion);
    }
    conclusion.ended.warnings.extend(advice::about_variables(work.spec));
    if let Some(session) = session {
        session.conclude(&inherited, &mut conclusion.ended);
    }
    conclusion
}

fn start_and_follow(
    runner: &mut RunnerContext,
    work: &mut Work,
    inherited: &[u8],
    session: Option<&mut Session>,
    mut plan: Option<&mut Plan>,
    reached: &mut dyn FnMut(&RunnerContext, Milestone),
) -> Conclusion {
    let (at_us, began) = (now_us(), Instant::now());
    let (spec, environment) = match &session {
        Some(session) => (&session.spec, session.environment.as_slice()),
        None => (work.spec, inherited),
    };
    let started = Streams::open(runner, work).map_err(Into::into).and_then(|streams| {
        if let Some(tree) = plan.as_mut().and_then(|plan| forking::fork(runner, plan, &streams)) {
            return Ok((streams, tree));
        }
        let leader = program::start(
            spec,
            environment,
            streams.far_ends(&runner.null),
            &work.attachments.passed,
            runner,
        )?;
        Ok((streams, Tree::new(leader, runner.args.keeper_args.whole_tree)))
    });
    let session_warnings = session.map(Session::program_started).unwrap_or_default();

    let spec = work.spec;
    let (mut streams, tree) = match started {
        Ok(started) => started,
        Err(failure) => return program::explain(failure, spec).into(),
    };
    let deadline_us = spec.timeout().map(|timeout| at_us + timeout.as_micros() as u64);
    work.deadline_us = work.deadline_us.or(deadline_us);
    // Room was set aside for this line. If the write fails anyway, the program is still supervised.
    let _ = work.record(record::Event::Started(Started {
        pid: tree.leader.pid(),
        warm: plan.map(|plan| matches!(plan, Plan::Warm(_))),
        output_at: [0, 1].map(|stream| work.outputs[stream].base),
        printed_before: printed_before(runner, work),
        cwd: spec.cwd_link.as_ref().and_then(|_| spec.cwd.clone()),
        warnings: [confining::warnings(runner, work), session_warnings].concat(),
        ..runner.started(at_us, work.deadline_us)
    }));
    reached(runner, Milestone::Started);
    streams.program_started(work);
    until_empty(runner, work, tree, streams, began)
}

/// For a restarted run: how much its earlier attempts have printed.
fn printed_before(runner: &RunnerContext, work: &Work) -> Option<[u64; 2]> {
    let is_restart = work.attempt > 1 && work.row.address.task.is_none();
    is_restart.then(|| [0, 1].map(|stream| work.stored_stream(runner, stream).extent.produced))
}
