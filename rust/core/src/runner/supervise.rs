//! The loop that carries one program from its start until nothing of its tree is left.

use std::time::Instant;

use super::context::{OrderSource, RunnerContext};
use super::lifecycle::{Cause, Lifecycle, Phase, Step, Trigger};
use super::sampler::Sampler;
use super::streams::{Flow, Streams};
use super::tree::{Remains, Tree};
use super::{Conclusion, Milestone, Work, program};
use crate::spec::{self, Leftovers};
use crate::status::{Outcome, now_us};
use crate::store::control::Action;
use crate::store::record::{self, Ended, Started, Usage};
use crate::sys::poll::Poll;
use crate::sys::reap::Exit;
use crate::sys::signal;

#[derive(Clone, Copy)]
enum Wake {
    Orders(OrderSource),
    Streams(Flow),
}

struct Supervision<'a, 'w> {
    runner: &'a mut RunnerContext,
    work: &'a mut Work<'w>,
    tree: Tree,
    streams: Streams,
    lifecycle: Lifecycle,
    /// Each of these three is taken when it fires.
    deadline: Option<Instant>,
    idle_deadline: Option<Instant>,
    sampler: Option<Sampler>,
    reason: Option<String>,
    stop_seen: bool,
}

pub(super) fn run(
    runner: &mut RunnerContext,
    work: &mut Work,
    reached: &mut dyn FnMut(&RunnerContext, Milestone),
) -> Conclusion {
    let spec = work.spec;
    let (at_us, began) = (now_us(), Instant::now());
    let started = Streams::open(runner, work).map_err(Into::into).and_then(|streams| {
        let spawned =
            program::start(spec, work.environment, streams.far_ends(&runner.null), &runner.args)?;
        Ok((streams, spawned))
    });
    let (mut streams, (leader, pidfd)) = match started {
        Ok(started) => started,
        Err(failure) => return program::explain(failure, spec).into(),
    };
    let whole_tree = runner.args.keeper_args.whole_tree;
    // Its room was set aside. Should it fail even so, the program must still be supervised.
    let _ = work.record(record::Event::Started(Started {
        at_us,
        pid: leader.pid(),
        runner_pid: work.row.pid,
        seat: runner.seat.clone(),
        whole_tree,
        deadline_us: spec.timeout().map(|timeout| at_us + timeout.as_micros() as u64),
        output_at: [0, 1].map(|stream| work.outputs[stream].base),
    }));
    reached(runner, Milestone::Started);
    streams.program_started(work);
    let mut supervision = Supervision {
        runner,
        work,
        tree: Tree::new(leader, pidfd, whole_tree),
        streams,
        lifecycle: Lifecycle::START,
        deadline: spec.timeout().map(|timeout| began + timeout),
        idle_deadline: spec.idle_timeout().map(|timeout| began + timeout),
        sampler: Sampler::for_spec(spec),
        reason: None,
        stop_seen: false,
    };
    while supervision.tree.remains == Remains::Some {
        supervision.turn();
    }
    supervision.conclude(began)
}

impl Supervision<'_, '_> {
    fn turn(&mut self) {
        let mut poll = Poll::new();
        if let Some(pidfd) = &self.tree.pidfd {
            // Taken for the SIGCHLD that comes with it, which would otherwise wake us once more.
            poll.readable(Wake::Orders(OrderSource::Signals), pidfd);
        }
        self.runner.watch(&mut poll, Wake::Orders, self.work.spec.ends_with_owner());
        self.streams.watch(&mut poll, Wake::Streams);
        for wake in poll.wait(self.next_timer()) {
            match wake {
                Wake::Orders(source) => {
                    let orders = self.runner.orders(source, &self.work.row.address);
                    // First, so that a program which has exited is not called stopped.
                    self.collect();
                    orders.into_iter().for_each(|order| self.obey(order));
                }
                Wake::Streams(flow) => {
                    if self.streams.serve(flow, &self.runner.home, self.work) {
                        self.idle_deadline = self
                            .idle_deadline
                            .and(self.work.spec.idle_timeout())
                            .map(|timeout| Instant::now() + timeout);
                        self.store_screen(Instant::now());
                        self.runner.bells.progressed();
                    }
                }
            }
        }
        if self.tree.remains == Remains::Some {
            self.check_timers(Instant::now());
        }
    }

    fn next_timer(&self) -> Option<Instant> {
        let kill_at = match self.lifecycle.phase {
            Phase::Terminating { kill_at } => Some(kill_at),
            Phase::Running | Phase::Killing => None,
        };
        let sample_at = self.sampler.as_ref().map(|sampler| sampler.due);
        let store_at = self.streams.terminal.as_ref().and_then(|terminal| terminal.store_at);
        let timers =
            [kill_at, self.deadline, self.idle_deadline, sample_at, store_at, self.tree.sweep_at];
        timers.into_iter().flatten().min()
    }

    fn check_timers(&mut self, now: Instant) {
        let grace = self.work.spec.kill_after();
        if self.deadline.take_if(|at| *at <= now).is_some() {
            self.end(Cause::Deadline, grace, None);
        }
        if self.idle_deadline.take_if(|at| *at <= now).is_some() {
            let seconds = self.work.spec.idle_timeout_s.unwrap_or_default();
            self.end(
                Cause::Idle,
                grace,
                Some(format!("idle_timeout_s: no output for {seconds} s")),
            );
        }
        if let Some(sampler) = self.sampler.as_mut().filter(|sampler| sampler.due <= now)
            && let Some((cause, reason)) = sampler.sample(&self.tree)
        {
            // One that outlives TERM and is still over its memory limit endangers the machine.
            let repeated = cause == Cause::Memory && self.lifecycle.cause == Some(cause);
            self.end(cause, if repeated { Default::default() } else { grace }, Some(reason));
        }
        self.advance(Trigger::TimePassed);
        if self.tree.sweep_at.is_some_and(|at| at <= now) {
            self.tree.sweep();
        }
        if self.store_screen(now) {
            self.runner.bells.progressed();
        }
    }

    fn store_screen(&mut self, now: Instant) -> bool {
        let terminal = self.streams.terminal.as_mut();
        terminal
            .filter(|terminal| terminal.store_at.is_some_and(|at| at <= now))
            .map(|terminal| terminal.store())
            .is_some()
    }

    fn collect(&mut self) {
        self.tree.collect();
        if self.tree.exit.is_some()
            && self.lifecycle.phase == Phase::Running
            && self.work.spec.leftovers != Some(Leftovers::Wait)
        {
            self.advance(Trigger::End { cause: None, grace: self.work.spec.kill_after() });
        }
    }

    fn obey(&mut self, order: Action) {
        match order {
            Action::Stop(crate::store::control::Termination { kill_after_s, .. }) => {
                self.stop_seen = true;
                self.end(
                    Cause::Stop,
                    kill_after_s.map_or(self.work.spec.kill_after(), spec::seconds),
                    None,
                );
            }
            Action::Signal { name, pid } => {
                if let Some(number) = signal::number(&name) {
                    self.tree.relay(number, pid, self.streams.foreground_group());
                }
            }
            Action::Resize { .. } => self.streams.accept(order),
            Action::Skip | Action::Input(_) | Action::Eof => {}
        }
    }

    fn end(&mut self, cause: Cause, grace: std::time::Duration, reason: Option<String>) {
        self.collect();
        if self.lifecycle.phase == Phase::Running && self.tree.remains == Remains::Some {
            self.reason = reason;
        }
        self.advance(Trigger::End { cause: Some(cause), grace });
    }

    fn advance(&mut self, event: Trigger) {
        if self.tree.remains != Remains::Some {
            return;
        }
        let was_running = self.lifecycle.phase == Phase::Running;
        let step;
        (self.lifecycle, step) = self.lifecycle.next(event, Instant::now());
        match step {
            Some(Step::Terminate) => self.tree.end(libc::SIGTERM),
            Some(Step::Kill) => self.tree.end(libc::SIGKILL),
            None => return,
        }
        if was_running {
            // Only the state's name depends on it.
            let _ = self.work.record(record::Event::Stopping);
        }
    }

    fn conclude(self, began: Instant) -> Conclusion {
        let Self { runner, work, tree, mut streams, lifecycle, reason, stop_seen, .. } = self;
        streams.finish(runner, work);
        let (exit_code, number) = match tree.exit {
            Some(Exit::Code(code)) => (Some(code), None),
            Some(Exit::Signal(number)) => (None, Some(number)),
            None => (None, None),
        };
        let outcome = match (lifecycle.cause, number) {
            (Some(Cause::Stop), _) => Outcome::Stopped,
            (Some(Cause::Deadline | Cause::Idle), _) => Outcome::Timeout,
            (Some(Cause::Memory | Cause::Cpu), _) => Outcome::Limit,
            (None, Some(number)) if signal::is_crash(number) => Outcome::Crashed,
            (None, Some(_)) => Outcome::Killed,
            (None, None) => Outcome::Exited,
        };
        let has_unkillable = tree.remains == Remains::Unreachable;
        let extents = [0, 1].map(|stream| work.outputs[stream].extent);
        let failed_write = work.outputs.iter().find_map(|output_file| output_file.error.as_ref());
        let usage = Usage {
            duration_us: began.elapsed().as_micros() as u64,
            cpu_us: tree.cpu.as_micros() as u64,
            max_rss_bytes: tree.max_rss_bytes,
            leftovers_killed: tree.leftovers_killed(),
            produced: extents.map(|extent| extent.produced),
            kept: extents.map(|extent| extent.kept()),
            output_error: failed_write
                .map(|cause| format!("some output could not be stored: {cause}")),
        };
        let ended = Ended {
            outcome,
            tree_clean: tree.is_proven_empty(),
            at_us: Some(now_us()),
            exit_code,
            signal: number.map(signal::name),
            error: reason.or_else(|| {
                has_unkillable.then(|| "processes remain that this user may not signal".into())
            }),
            usage: Some(usage),
            ..Ended::default()
        };
        Conclusion { ended, stop_seen, has_unkillable, streams: Some(streams) }
    }
}
