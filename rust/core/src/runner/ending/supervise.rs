//! The loop that carries one program from its start until nothing of its tree is left.

use std::time::{Duration, Instant};

use super::conclusion::Conclusion;
use super::first_signal::FirstSignal;
use super::handover::{self, Handover, Successor};
use super::lifecycle::{Cause, Fate, Lifecycle, Phase, Step, Trigger};
use super::linger::{Ending, Linger};
use super::sampler::Sampler;
use super::tree::{Remains, Tree};
use crate::runner::context::{OrderSource, RunnerContext};
use crate::runner::io::streams::{Flow, Streams};
use crate::runner::service::checks::{Checks, Verdict};
use crate::runner::service::file_changes;
use crate::runner::service::stop_command::StopCommand;
use crate::runner::start::confining;
use crate::runner::work::Work;
use crate::spec::{self, Leftovers, StopOrder};
use crate::status::{Outcome, now_us};
use crate::store::control::{Action, Termination};
use crate::store::record::{self, Ended, Usage};
use crate::sys::poll::Poll;
use crate::sys::reap::Exit;
use crate::sys::signal;

#[derive(Clone, Copy)]
enum Wake {
    Orders(OrderSource),
    Streams(Flow),
    Probe,
    Sandbox,
    Files,
}

struct Supervision<'a, 'w> {
    runner: &'a mut RunnerContext,
    work: &'a mut Work<'w>,
    tree: Tree,
    streams: Streams,
    lifecycle: Lifecycle,
    /// Each of the two deadlines becomes None when it fires.
    deadline: Option<Instant>,
    idle_deadline: Option<Instant>,
    sampler: Option<Sampler>,
    reason: Option<String>,
    stop_seen: bool,
    restart_asked: bool,
    /// The watched files for whose change it is being ended.
    changed: Option<String>,
    /// Present for a service until its program exits or its ending begins.
    checks: Option<Box<Checks>>,
    ready_at: Option<Instant>,
    ill_for: Duration,
    stop_command: StopCommand,
    /// A stop's own signal, kept while the `stop_command` runs.
    chosen_signal: Option<i32>,
    /// The first signals that have been sent. A stop is repeated until it is acknowledged.
    signals_sent: Vec<i32>,
    /// Measures whether the leftovers are working, during [`Phase::Lingering`].
    linger: Linger,
    ended_leftovers: Option<Ending>,
    warnings: Vec<String>,
}

/// Returns when the tree is empty, or when what is left of it is to go on as another run.
pub fn until_empty(
    runner: &mut RunnerContext,
    work: &mut Work,
    mut tree: Tree,
    streams: Streams,
    began: Instant,
) -> Conclusion {
    // A batch's tasks are many and are seldom stopped, so they would not earn it back.
    if work.row.address.task.is_none() && !runner.serves_shell {
        tree.prepare_for_stop();
    }

    let (spec, cpu_before) = (work.spec, tree.cpu);
    let time_left = |deadline_us: u64| Duration::from_micros(deadline_us.saturating_sub(now_us()));
    let mut supervision = Supervision {
        deadline: work.deadline_us.map(|deadline_us| Instant::now() + time_left(deadline_us)),
        checks: Checks::for_work(work),
        linger: Linger::new(streams.input_pipe),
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
        changed: None,
        ready_at: None,
        ill_for: Duration::ZERO,
        stop_command: StopCommand::default(),
        chosen_signal: None,
        signals_sent: Vec::new(),
        ended_leftovers: None,
        warnings: Vec::new(),
    };
    let successor = supervision.run();
    supervision.conclude(successor, began, cpu_before)
}

impl Supervision<'_, '_> {
    /// Returns the run that takes over the leftovers, if one does.
    fn run(&mut self) -> Option<Successor> {
        while self.tree.remains == Remains::Some || self.stop_command.is_running() {
            let Phase::HandingOver(fate) = self.lifecycle.phase else {
                self.turn();
                continue;
            };

            match handover::publish(self.runner, self.work, &self.tree, fate) {
                Ok(successor) => return Some(successor),
                Err(error) => {
                    let reason = record::clip(&error.message);
                    self.warnings.push(format!("Waited for its leftover processes: {reason}."));
                    self.advance(Trigger::HandoverRefused, None);
                }
            }
        }
        None
    }

    fn turn(&mut self) {
        let mut poll = Poll::new();
        self.runner.watch(&mut poll, Wake::Orders, self.work.spec.ends_with_owner());
        self.streams.watch(&mut poll, Wake::Streams);
        self.stop_command.watch(&mut poll, Wake::Probe);
        confining::watch(self.runner, &mut poll, Wake::Sandbox);
        if let Some(files) = &self.runner.file_watch {
            poll.readable(Wake::Files, files);
        }
        if let Some(checks) = &self.checks {
            checks.watch(&mut poll, Wake::Probe);
        }

        for wake in self.runner.inbox.wait(poll, self.next_timer()) {
            match wake {
                Wake::Probe => {}
                Wake::Sandbox => confining::attend(self.runner, self.work),
                Wake::Files => self.runner.file_watch.iter_mut().for_each(|files| files.read()),
                Wake::Orders(source) => {
                    let orders = self.runner.orders(source, &self.work.row.address);
                    // Reap first, so that a program which has exited is not called stopped.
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
            self.restart_if_changed();
            self.run_checks();
        }
    }

    /// A change that comes once an ending has begun is left for the pause after it.
    fn restart_if_changed(&mut self) {
        if self.runner.file_watch.is_none() || self.lifecycle.phase.is_ending() {
            return;
        }
        if let Some(files) = file_changes::take(self.runner, self.work, || self.tree.members()) {
            self.changed = Some(files);
            self.end(Cause::Restart, self.work.spec.kill_after(), None, None);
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
                // Room was set aside for this line.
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
        let phase_at = match self.lifecycle.phase {
            Phase::Terminating { kill_at: at } | Phase::Commanding { until: at, .. } => Some(at),
            Phase::Lingering(_) => Some(self.linger.due),
            Phase::Running | Phase::Waiting | Phase::HandingOver(_) | Phase::Killing => None,
        };
        let sample_at = self.sampler.as_ref().map(|sampler| sampler.due);
        let store_at = self.streams.terminal.as_ref().and_then(|terminal| terminal.store_at);
        let deadlines = [self.deadline, self.idle_deadline];
        let check_at = self.checks.as_deref().and_then(Checks::next_timer);
        let files = self.runner.file_watch.as_ref().filter(|_| !self.lifecycle.phase.is_ending());
        let change_at = files.and_then(|files| files.due());
        let timers = [phase_at, sample_at, store_at, check_at, change_at, self.tree.sweep_at];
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
        if matches!(self.lifecycle.phase, Phase::Lingering(_))
            && self.linger.due <= now
            && self.linger.is_over(&self.tree)
        {
            self.collect();
            self.advance(Trigger::LingerOver { grace }, None);
        }
        if let Some(sampler) = self.sampler.as_mut().filter(|sampler| sampler.due <= now)
            && let Some((cause, reason)) = sampler.sample(&self.tree)
        {
            // A tree that is still over its memory limit after TERM endangers the machine.
            let repeated = cause == Cause::Memory && self.lifecycle.cause == Some(cause);
            let is_urgent = repeated || cause == Cause::Processes;
            self.end(cause, if is_urgent { Duration::ZERO } else { grace }, None, Some(reason));
        }
        self.advance(Trigger::TimePassed, None);
        if self.tree.sweep_at.is_some_and(|at| at <= now) {
            self.tree.sweep();
            self.note_exit();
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
        self.note_exit();
    }

    fn note_exit(&mut self) {
        if let Some(exit) = self.tree.exit {
            self.advance(Trigger::ProgramExited(Fate::of(self.work.spec, exit)), None);
        }
    }

    fn obey(&mut self, order: Action) {
        match order {
            Action::Stop(Termination { kill_after_s, signal }) => {
                if !self.stop_seen && self.work.spec.restarts() {
                    // If we die, this line tells the next runner not to restart the program.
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
        // The program may have exited by now. For an order, `turn` has just looked.
        if !matches!(cause, Cause::Stop | Cause::Restart) {
            self.collect();
        }
        let was_ending = self.lifecycle.phase.is_ending();
        self.advance(Trigger::End { cause, grace }, signal);
        if !was_ending && self.lifecycle.phase.is_ending() {
            self.reason = reason;
        }
    }

    /// `chosen` is a stop's own signal, which is sent even if the ending began with another.
    fn advance(&mut self, trigger: Trigger, chosen: Option<i32>) {
        if self.tree.remains != Remains::Some {
            return;
        }
        let (was_ending, now) = (self.lifecycle.phase.is_ending(), Instant::now());
        let step;
        (self.lifecycle, step) = self.lifecycle.next(trigger, now);
        let begins_ending = !was_ending && self.lifecycle.phase.is_ending();

        if begins_ending && self.lifecycle.cause.is_none() {
            let was_cut_short = matches!(trigger, Trigger::End { .. });
            self.ended_leftovers = Some(self.linger.ending(&self.tree, was_cut_short));
        }
        if step.is_some() {
            self.checks = None;
            self.stop_command.cut_short(self.work.spec, begins_ending && step == Some(Step::Kill));
        }

        self.chosen_signal = chosen.or(self.chosen_signal);
        let is_new = self.chosen_signal.is_some_and(|number| !self.signals_sent.contains(&number));
        match (step, self.lifecycle.phase) {
            (Some(Step::Linger), _) => self.linger.begin(self.work.spec.linger()),
            (Some(Step::Kill), _) => self.tree.kill(),
            (Some(Step::RunCommand), Phase::Commanding { until, .. }) => {
                self.stop_command.start(self.runner, self.work, until);
                if !self.stop_command.is_running() {
                    self.advance(Trigger::CommandEnded, None);
                }
            }
            (_, Phase::Terminating { kill_at }) if step.is_some() || is_new => {
                self.send_first_signal(now + (kill_at - now) / 2);
            }
            _ => {}
        }
        if begins_ending {
            // Only the name of the state depends on this line, so a failure is harmless.
            let _ = self.work.record(record::Event::Stopping);
        }
    }

    /// With `parents_first`, a parent that handles the signal has until `halfway` to pass it on.
    fn send_first_signal(&mut self, halfway: Instant) {
        let spec = self.work.spec;
        let own = spec.stop_signal.as_deref().and_then(signal::number);
        let number = self.chosen_signal.or(own).unwrap_or(libc::SIGTERM);
        self.signals_sent.push(number);
        if number == libc::SIGKILL {
            return self.advance(Trigger::KillNow, None);
        }

        let is_ordered = spec.stop_order.unwrap_or_default() == StopOrder::ParentsFirst;
        let on_terminal = self.streams.terminal.is_some();
        self.tree.terminate(FirstSignal::new(number, is_ordered.then_some(halfway), on_terminal));
    }

    fn conclude(
        self,
        successor: Option<Successor>,
        began: Instant,
        cpu_before: Duration,
    ) -> Conclusion {
        let Self { runner, work, tree, mut streams, lifecycle, reason, stop_seen, .. } = self;
        let Self { ended_leftovers, mut warnings, .. } = self;
        // A probe that is still running must be gone before anyone is told that the run has ended.
        drop(self.checks);
        if successor.is_some() {
            streams.drain(runner, work);
        } else {
            streams.finish(runner, work);
        }

        let leftovers_killed = match &ended_leftovers {
            Some(ending) => ending.count.max(tree.signalled()),
            None if lifecycle.has_only_leftovers => tree.signalled(),
            None => 0,
        };
        let ended_leftovers = ended_leftovers.filter(|_| leftovers_killed > 0);
        let had_work_left = ended_leftovers.as_ref().is_some_and(Ending::has_interrupted_work);
        let cause = lifecycle.deciding_cause(had_work_left && tree.exit == Some(Exit::Code(0)));
        let reason = reason.filter(|_| cause.is_some());
        warnings.extend(ended_leftovers.map(|ending| ending.warning(leftovers_killed, work.spec)));
        warnings.extend(self.stop_command.warning);
        let (exit_code, number) = match tree.exit {
            Some(Exit::Code(code)) => (Some(code), None),
            Some(Exit::Signal(number)) => (None, Some(number)),
            None => (None, None),
        };
        let sampler = self.sampler.as_ref();
        let missed = sampler.filter(|_| cause.is_none()).and_then(|it| it.last_look(&tree));
        let (cause, reason) =
            missed.map_or((cause, reason), |(cause, reason)| (Some(cause), Some(reason)));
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
            warnings,
            leftovers_run_id: successor.as_ref().map(|successor| successor.run_id.clone()),
            changed: self.changed.filter(|_| !stop_seen),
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
