//! The loop that carries one program from its start until nothing of its tree is left.

use std::time::{Duration, Instant};

use super::context::{OrderSource, RunnerContext};
use super::first_signal::FirstSignal;
use super::handover::{self, Handover, Successor};
use super::lifecycle::{Cause, Lifecycle, Phase, Step, Trigger};
use super::linger::{Ending, Linger};
use super::sampler::Sampler;
use super::service::checks::{Checks, Verdict};
use super::service::stop_command::StopCommand;
use super::streams::{Flow, Streams};
use super::tree::{Remains, Tree};
use super::{Conclusion, Work};
use crate::spec::{self, Leftovers, Restart, StopOrder};
use crate::status::{Outcome, now_us};
use crate::store::control::{Action, Termination};
use crate::store::record::{self, Ended, Usage};
use crate::store::troubles;
use crate::sys::poll::Poll;
use crate::sys::reap::Exit;
use crate::sys::signal;

#[derive(Clone, Copy)]
enum Wake {
    Orders(OrderSource),
    Streams(Flow),
    Probe,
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
    restart_asked: bool,
    /// Present for a service until its program exits or its ending begins.
    checks: Option<Checks>,
    ready_at: Option<Instant>,
    ill_for: Duration,
    stop_command: StopCommand,
    /// A stop's own signal, kept while the `stop_command` runs.
    chosen_signal: Option<i32>,
    /// The first signals that have been sent. A stop is repeated until it is acknowledged.
    signals_sent: Vec<i32>,
    /// Present from the program's exit until its leftovers are ended or handed over.
    linger: Option<Linger>,
    ended_leftovers: Option<Ending>,
    /// The ending began when the program had exited already.
    ended_after_exit: bool,
    successor: Option<Successor>,
}

/// Returns when the tree is empty, or when what is left of it is to go on as another run.
pub(super) fn until_empty(
    runner: &mut RunnerContext,
    work: &mut Work,
    tree: Tree,
    streams: Streams,
    began: Instant,
) -> Conclusion {
    let (spec, cpu_before) = (work.spec, tree.cpu);
    let time_left = |deadline_us: u64| Duration::from_micros(deadline_us.saturating_sub(now_us()));
    let mut supervision = Supervision {
        deadline: work.deadline_us.map(|deadline_us| Instant::now() + time_left(deadline_us)),
        checks: Checks::for_work(work),
        runner,
        work,
        tree,
        streams,
        lifecycle: Lifecycle::new(spec.stop_command.is_some()),
        idle_deadline: spec.idle_timeout().map(|timeout| began + timeout),
        sampler: Sampler::for_spec(spec),
        reason: None,
        stop_seen: false,
        restart_asked: false,
        ready_at: None,
        ill_for: Duration::ZERO,
        stop_command: StopCommand::default(),
        chosen_signal: None,
        signals_sent: Vec::new(),
        linger: None,
        ended_leftovers: None,
        ended_after_exit: false,
        successor: None,
    };
    while supervision.is_unfinished() {
        supervision.turn();
    }
    supervision.conclude(began, cpu_before)
}

impl Supervision<'_, '_> {
    fn is_unfinished(&self) -> bool {
        self.tree.remains == Remains::Some && self.successor.is_none()
            || self.stop_command.is_running()
    }

    fn turn(&mut self) {
        let mut poll = Poll::new();
        if let Some(pidfd) = &self.tree.pidfd {
            // Taken for the SIGCHLD that comes with it, which would otherwise wake us once more.
            poll.readable(Wake::Orders(OrderSource::Signals), pidfd);
        }
        self.runner.watch(&mut poll, Wake::Orders, self.work.spec.ends_with_owner());
        self.streams.watch(&mut poll, Wake::Streams);
        self.stop_command.watch(&mut poll, Wake::Probe);
        if let Some(checks) = &self.checks {
            checks.watch(&mut poll, Wake::Probe);
        }

        for wake in poll.wait(self.next_timer()) {
            match wake {
                Wake::Probe => {}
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
                        if let Some(checks) = &mut self.checks {
                            checks.note_output(self.runner, self.work);
                        }
                    }
                }
            }
        }

        if self.stop_command.has_just_ended() {
            self.advance(Trigger::CommandEnded, None);
        }
        if self.tree.remains == Remains::Some {
            self.check_timers(Instant::now());
            self.run_checks();
        }
    }

    fn run_checks(&mut self) {
        if self.tree.exit.is_some() && self.work.spec.leftovers != Some(Leftovers::Wait) {
            self.checks = None;
        }
        let Some(checks) = &mut self.checks else { return };
        match checks.advance(self.runner, self.work, &self.tree) {
            Some(Verdict::Ready) => {
                self.ready_at = Some(Instant::now());
                // Its room was set aside.
                let _ = self.work.record(record::Event::Ready { at_us: now_us() });
                self.runner.bells.state_changed();
            }
            Some(Verdict::Unhealthy(reason)) => {
                self.ill_for = checks.well_at.elapsed();
                self.checks = None;
                self.end(Cause::Unhealthy, self.work.spec.kill_after(), None, Some(reason));
            }
            None => {}
        }
    }

    fn next_timer(&self) -> Option<Instant> {
        if self.tree.remains != Remains::Some {
            return self.stop_command.until();
        }
        let kill_at = match self.lifecycle.phase {
            Phase::Terminating { kill_at: at } | Phase::Commanding { until: at, .. } => Some(at),
            Phase::Running | Phase::Killing => None,
        };
        let sample_at = self.sampler.as_ref().map(|sampler| sampler.due);
        let store_at = self.streams.terminal.as_ref().and_then(|terminal| terminal.store_at);
        let linger_at = self.linger.as_ref().map(|linger| linger.due);
        let deadlines = [self.deadline, self.idle_deadline];
        let check_at = self.checks.as_ref().and_then(Checks::next_timer);
        let timers = [kill_at, sample_at, store_at, linger_at, check_at, self.tree.sweep_at];
        timers.into_iter().chain(deadlines).flatten().min()
    }

    fn check_timers(&mut self, now: Instant) {
        let grace = self.work.spec.kill_after();
        if self.deadline.take_if(|at| *at <= now).is_some() {
            self.end(Cause::Deadline, grace, None, None);
        }
        // Behind a slow foreground reader, a program is held up and not silent.
        if self.idle_deadline.is_some_and(|at| at <= now) && self.streams.has_unread() {
            self.idle_deadline = self.work.spec.idle_timeout().map(|timeout| now + timeout);
        }
        if self.idle_deadline.take_if(|at| *at <= now).is_some() {
            let seconds = self.work.spec.idle_timeout_s.unwrap_or_default();
            let reason = format!("idle_timeout_s: no output for {seconds} s");
            self.end(Cause::Idle, grace, None, Some(reason));
        }
        if let Some(linger) = self.linger.as_mut().filter(|linger| linger.due <= now)
            && linger.is_over(&self.tree)
        {
            self.collect();
            self.settle_leftovers(false);
        }
        if self.successor.is_some() {
            return;
        }
        if let Some(sampler) = self.sampler.as_mut().filter(|sampler| sampler.due <= now)
            && let Some((cause, reason)) = sampler.sample(&self.tree)
        {
            // One that outlives TERM and is still over its memory limit endangers the machine.
            let repeated = cause == Cause::Memory && self.lifecycle.cause == Some(cause);
            let is_urgent = repeated || cause == Cause::Processes;
            self.end(cause, if is_urgent { Duration::ZERO } else { grace }, None, Some(reason));
        }
        self.advance(Trigger::TimePassed, None);
        if self.tree.sweep_at.is_some_and(|at| at <= now) {
            self.tree.sweep();
            self.begin_lingering_if_due();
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
        self.begin_lingering_if_due();
    }

    fn begin_lingering_if_due(&mut self) {
        let is_due = self.tree.exit.is_some()
            && self.tree.remains == Remains::Some
            && self.lifecycle.phase == Phase::Running
            && self.work.spec.leftovers != Some(Leftovers::Wait)
            && self.linger.is_none()
            && self.successor.is_none();
        if is_due {
            self.linger = Some(Linger::new(self.work.spec.linger(), self.streams.input_pipe));
        }
    }

    /// Ends the lingering by handing the leftovers over, or else by ending them.
    fn settle_leftovers(&mut self, was_cut_short: bool) {
        if self.tree.remains == Remains::Some && self.keeps_leftovers() {
            match handover::publish(self.runner, self.work, &self.tree) {
                Ok(successor) => {
                    self.successor = Some(successor);
                    self.linger = None;
                    return;
                }
                Err(error) => troubles::note(&error),
            }
        }
        self.end_leftovers(was_cut_short, self.work.spec.kill_after(), None);
    }

    /// The next attempt needs an empty tree.
    fn keeps_leftovers(&self) -> bool {
        let may_restart = match self.work.spec.restart.unwrap_or_default() {
            Restart::Never => false,
            Restart::OnFailure => self.tree.exit != Some(Exit::Code(0)),
            Restart::Always => true,
        };
        self.work.spec.leftovers == Some(Leftovers::Keep) && !may_restart
    }

    fn end_leftovers(&mut self, was_cut_short: bool, grace: Duration, signal: Option<i32>) {
        if let Some(linger) = self.linger.take().filter(|_| self.tree.remains == Remains::Some) {
            self.ended_leftovers = Some(linger.ending(&self.tree, was_cut_short));
            self.advance(Trigger::End { cause: None, grace }, signal);
        }
    }

    fn obey(&mut self, order: Action) {
        match order {
            Action::Stop(Termination { kill_after_s, signal }) => {
                if !self.stop_seen && self.work.spec.restarts() {
                    // For a runner that takes over from us. Its room was set aside.
                    let _ = self.work.record(record::Event::StopRequested);
                }
                self.stop_seen = true;
                let grace = kill_after_s.map_or(self.work.spec.kill_after(), spec::seconds);
                self.end(Cause::Stop, grace, signal.as_deref().and_then(signal::number), None);
            }
            Action::Restart { attempt } if attempt == self.work.attempt + 1 => {
                self.restart_asked = true;
                self.end(Cause::Restart, self.work.spec.kill_after(), None, None);
            }
            Action::Signal { name, pid } => {
                if let Some(number) = signal::number(&name) {
                    self.tree.relay(number, pid, self.streams.foreground_group());
                }
            }
            Action::Resize { .. } => self.streams.accept(order),
            Action::Restart { .. }
            | Action::Change { .. }
            | Action::Skip
            | Action::Input(_)
            | Action::Eof => {}
        }
    }

    fn end(&mut self, cause: Cause, grace: Duration, signal: Option<i32>, reason: Option<String>) {
        self.collect();
        // Once the program has exited the outcome is its own, but a limit is on the whole tree.
        match cause {
            _ if self.successor.is_some() => return,
            Cause::Stop | Cause::Restart if self.linger.is_some() => {
                return self.end_leftovers(true, grace, signal);
            }
            Cause::Deadline | Cause::Idle if self.linger.is_some() => {
                return self.settle_leftovers(true);
            }
            _ => self.linger = None,
        }
        if self.lifecycle.phase == Phase::Running && self.tree.remains == Remains::Some {
            self.reason = reason;
        }
        self.advance(Trigger::End { cause: Some(cause), grace }, signal);
    }

    /// `chosen` is a stop's own signal, which is sent even if the ending began with another.
    fn advance(&mut self, trigger: Trigger, chosen: Option<i32>) {
        if self.tree.remains != Remains::Some {
            return;
        }
        let (was_running, now) = (self.lifecycle.phase == Phase::Running, Instant::now());
        if was_running {
            self.ended_after_exit = self.tree.exit.is_some();
        }
        let step;
        (self.lifecycle, step) = self.lifecycle.next(trigger, now);

        if step.is_some() {
            self.checks = None;
            self.stop_command.cut_short(self.work.spec, was_running && step == Some(Step::Kill));
        }
        self.chosen_signal = chosen.or(self.chosen_signal);
        let chosen = self.chosen_signal;
        let is_new = chosen.is_some_and(|number| !self.signals_sent.contains(&number));
        match (step, self.lifecycle.phase) {
            (Some(Step::Kill), _) => self.tree.kill(),
            (Some(Step::RunCommand), Phase::Commanding { until, .. }) => {
                self.stop_command.start(self.runner, self.work, until);
                if !self.stop_command.is_running() {
                    self.advance(Trigger::CommandEnded, None);
                }
            }
            (_, Phase::Terminating { kill_at }) if step.is_some() || is_new => {
                let spec = self.work.spec;
                let own = spec.stop_signal.as_deref().and_then(signal::number);
                let number = chosen.or(own).unwrap_or(libc::SIGTERM);
                let holds = spec.stop_order == Some(StopOrder::ParentsFirst);
                let hold_until = holds.then(|| now + (kill_at - now) / 2);
                let on_terminal = self.streams.terminal.is_some();
                self.signals_sent.push(number);
                if number == libc::SIGKILL {
                    self.advance(Trigger::End { cause: None, grace: Duration::ZERO }, None);
                } else {
                    self.tree.terminate(FirstSignal::new(number, hold_until, on_terminal));
                }
            }
            _ => return,
        }
        if was_running {
            // Only the state's name depends on it.
            let _ = self.work.record(record::Event::Stopping);
        }
    }

    fn conclude(self, began: Instant, cpu_before: Duration) -> Conclusion {
        let Self { runner, work, tree, mut streams, lifecycle, reason, stop_seen, .. } = self;
        let Self { ended_leftovers, successor, .. } = self;
        // A probe that is still going must be gone too, before anyone is told that the run is.
        drop(self.checks);
        if successor.is_some() {
            streams.drain(runner, work);
        } else {
            streams.finish(runner, work);
        }

        let leftovers_killed = match &ended_leftovers {
            Some(ending) => ending.count.max(tree.signalled()),
            None if self.ended_after_exit => tree.signalled(),
            None => 0,
        };
        let ended_leftovers = ended_leftovers.filter(|_| leftovers_killed > 0);
        let warning = ended_leftovers.map(|ending| ending.warning(leftovers_killed, work.spec));
        let (exit_code, number) = match tree.exit {
            Some(Exit::Code(code)) => (Some(code), None),
            Some(Exit::Signal(number)) => (None, Some(number)),
            None => (None, None),
        };
        let sampler = self.sampler.as_ref();
        let missed =
            sampler.filter(|_| lifecycle.cause.is_none()).and_then(|it| it.last_look(&tree));
        let (cause, reason) =
            missed.map_or((lifecycle.cause, reason), |(cause, reason)| (Some(cause), Some(reason)));
        let cpu = tree.cpu.max(spec::seconds(sampler.map_or(0.0, |sampler| sampler.cpu_s)));
        let outcome = match (cause, number) {
            (Some(Cause::Stop | Cause::Restart), _) => Outcome::Stopped,
            (Some(Cause::Unhealthy), _) => Outcome::Unhealthy,
            (Some(Cause::Deadline | Cause::Idle), _) => Outcome::Timeout,
            (Some(Cause::Memory | Cause::Cpu | Cause::Processes), _) => Outcome::Limit,
            (None, Some(number)) if signal::is_crash(number) => Outcome::Crashed,
            (None, Some(_)) => Outcome::Killed,
            (None, None) => Outcome::Exited,
        };
        let has_unkillable = tree.remains == Remains::Unreachable;
        let extents = [0, 1].map(|stream| work.outputs[stream].extent);
        let failed_write = work.outputs.iter().find_map(|output_file| output_file.error.as_ref());
        let usage = Usage {
            duration_us: began.elapsed().as_micros() as u64,
            cpu_us: (cpu - cpu_before).as_micros() as u64,
            max_rss_bytes: tree.max_rss_bytes,
            leftovers_killed,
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
            warnings: warning.into_iter().chain(self.stop_command.warning).collect(),
            leftovers_run_id: successor.as_ref().map(|successor| successor.run_id.clone()),
            ..Ended::default()
        };
        let (handover, streams) = match successor {
            Some(successor) => (Some(Box::new(Handover { successor, tree, streams })), None),
            None => (None, Some(streams)),
        };
        Conclusion {
            restart_asked: self.restart_asked,
            ready_for: self
                .ready_at
                .map_or(Duration::ZERO, |at| at.elapsed().saturating_sub(self.ill_for)),
            ended,
            stop_seen,
            has_unkillable,
            streams,
            handover,
        }
    }
}
