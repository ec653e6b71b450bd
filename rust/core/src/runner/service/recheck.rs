//! Checking again, because someone asks, whether a service that has been ready still is.
//!
//! A failure here never ends the attempt. The program may be reloading, or paused in a debugger.

use std::fs::File;
use std::io::{self, Read};
use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use super::Finding;
use super::command_probe::CommandProbe;
use super::http_probe::HttpProbe;
use super::probe::Probe;
use crate::runner::context::RunnerContext;
use crate::runner::ending::tree::Tree;
use crate::runner::work::Work;
use crate::spec::{Port, RunSpec};
use crate::status::now_us;
use crate::store::control::{self, Fifo};
use crate::store::record::{ATTEMPT_BYTES, Event, clip};
use crate::sys::net::Listeners;
use crate::sys::poll::Poll;
use crate::sys::{fifo, file};

const SHORTEST_PROBE: Duration = Duration::from_secs(2);
const LONGEST_PROBE: Duration = Duration::from_secs(10);
/// While a service is not ready, it is checked often for this long after each question.
const ATTENTION: Duration = Duration::from_secs(60);
const QUICKEST_RETRY: Duration = Duration::from_millis(100);
const UNATTENDED_RETRY: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
enum Check {
    Listening,
    /// The kernel completes a connection to a listener even if no program ever takes it.
    Accepting,
    Http,
    Command,
}

pub struct Recheck {
    questions: File,
    port: Option<u16>,
    listener: SocketAddr,
    /// Whether several processes had the listening socket when the service became ready.
    had_workers: bool,
    probe_time: Duration,
    /// What has yet to hold in this round. The last is next.
    remaining: Vec<Check>,
    probe: Option<Probe>,
    /// When the next round begins. None during a round, and while all is well and nobody asks.
    due: Option<Instant>,
    /// A question awaits its answer.
    is_asked: bool,
    asked_at: Instant,
    has_lapsed: bool,
    /// Whether rounds include the `ready_command`, from a question until all checks hold.
    runs_command: bool,
}

impl Recheck {
    /// For an attempt that has just become ready. None if none of its checks can be repeated.
    pub fn new(
        spec: &RunSpec,
        runner: &RunnerContext,
        tree: &Tree,
        last_probe_took: Duration,
    ) -> Option<Self> {
        let port = match spec.port {
            Some(Port::Number(port)) => Some(port),
            _ => None,
        };
        if port.is_none() && spec.ready_command.is_none() {
            return None;
        }

        let path = Fifo::Questions.path(&runner.home, &runner.seat);
        let questions = fifo::make(&path).and_then(|()| fifo::open_both(&path));
        let note = |cause: &io::Error| {
            crate::store::troubles::note(format_args!("cannot open {}: {cause}", path.display()));
        };
        Some(Self {
            questions: questions.inspect_err(note).ok()?,
            port,
            listener: (Ipv4Addr::LOCALHOST, port.unwrap_or_default()).into(),
            had_workers: port.is_some_and(|port| {
                has_only_its_port(spec) && count_holders(port, runner, tree) > 1
            }),
            probe_time: (last_probe_took * 3).clamp(SHORTEST_PROBE, LONGEST_PROBE),
            remaining: Vec::new(),
            probe: None,
            due: None,
            is_asked: false,
            asked_at: Instant::now(),
            has_lapsed: false,
            runs_command: false,
        })
    }

    pub fn watch<Label: Copy>(&self, poll: &mut Poll<Label>, label: Label) {
        poll.readable(label, &self.questions);
        self.probe.iter().for_each(|probe| probe.watch(poll, label));
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.probe.as_ref().map(Probe::until).or(self.due)
    }

    /// Does what is due. A round that is under way also answers the questions that come meanwhile.
    pub fn advance(&mut self, runner: &RunnerContext, work: &mut Work, tree: &Tree) {
        let mut questions = [0; 256];
        if let Ok(len @ 1..) = self.questions.read(&mut questions) {
            // A sandboxed caller may have written the script that an unconfined command runs.
            self.runs_command |= work.spec.is_sandboxed()
                || questions[..len].iter().any(|&it| it != control::SANDBOXED_QUESTION);
            (self.is_asked, self.asked_at) = (true, Instant::now());
            self.due = self.remaining.is_empty().then_some(self.asked_at);
        }
        if self.due.take_if(|due| *due <= Instant::now()).is_some() {
            let has_command = self.runs_command && work.spec.ready_command.is_some();
            self.remaining.extend(has_command.then_some(Check::Command));
            self.remaining.extend(self.port.map(|_| Check::Listening));
            if self.remaining.is_empty() {
                self.end_round(Ok(()), runner, work);
            }
        }

        while let Some(&check) = self.remaining.last()
            && let Some(finding) = self.carry_on(check, runner, work, tree)
        {
            if finding.is_err() || self.remaining.is_empty() {
                self.end_round(finding, runner, work);
            }
        }
    }

    /// Takes the check off the list once it has a finding. None while its probe is going.
    fn carry_on(
        &mut self,
        check: Check,
        runner: &RunnerContext,
        work: &Work,
        tree: &Tree,
    ) -> Option<Finding> {
        // Once it has failed, a check gets its whole time, or a slow one might never hold again.
        let until = Instant::now() + if self.has_lapsed { LONGEST_PROBE } else { self.probe_time };
        let (spec, subject) = (work.spec, check.subject());
        let started = match (self.probe.take(), check) {
            (Some(probe), _) => Ok(probe),
            (None, Check::Listening) => {
                self.remaining.pop();
                return Some(self.find_listener(spec, runner, tree));
            }
            (None, Check::Accepting) => HttpProbe::knock(self.listener, until).map(Probe::Http),
            (None, Check::Http) => {
                let path = spec.ready_http.as_deref().unwrap_or_default();
                HttpProbe::start(self.listener, path, until).map(Probe::Http)
            }
            (None, Check::Command) => {
                let command = spec.ready_command.clone().unwrap_or_default();
                CommandProbe::start(&command, work, runner, until).map(Probe::Command)
            }
        };
        let finding = match started {
            Ok(probe) => self.probe.insert(probe).finding()?,
            Err(cause) => Err(format!("failed: {cause}")),
        };

        self.probe = None;
        self.remaining.pop();
        Some(finding.map_err(|reason| format!("{subject} {reason}")))
    }

    /// Also plans the check that goes to the listener.
    fn find_listener(&mut self, spec: &RunSpec, runner: &RunnerContext, tree: &Tree) -> Finding {
        let (port, is_awaited) = (self.port.unwrap_or_default(), spec.awaits_port != Some(false));
        let Some(listener) =
            Listeners::seen_by(runner.pid).of_run(runner.pid, &tree.members(), port)
        else {
            return if is_awaited {
                Err(format!("nothing listens on port {port}"))
            } else {
                Ok(())
            };
        };
        self.listener = listener;

        // A reloader keeps the socket when its worker has died. Other servers are spared the
        // connection, since some take only one.
        let has_lost_workers = || self.had_workers && count_holders(port, runner, tree) == 1;
        if spec.ready_http.is_some() {
            self.remaining.push(Check::Http);
        } else if !is_awaited || has_lost_workers() {
            self.remaining.push(Check::Accepting);
        }
        Ok(())
    }

    /// The record comes first, so that whoever sees the answer also sees the change.
    fn end_round(&mut self, finding: Finding, runner: &RunnerContext, work: &mut Work) {
        self.remaining.clear();
        let (has_failed, is_asked) = (finding.is_err(), std::mem::take(&mut self.is_asked));
        let has_changed = has_failed != self.has_lapsed;
        let mut publish = || {
            if has_changed {
                record_change(work, finding.clone())?;
                self.has_lapsed = has_failed;
            }
            if is_asked { control::count_answer(&runner.home, &runner.seat) } else { Ok(()) }
        };
        if let Err(cause) = publish() {
            crate::store::troubles::note(format_args!("cannot record a readiness check: {cause}"));
        }
        if has_changed || is_asked {
            runner.bells.state_changed();
        }

        self.runs_command &= has_failed;
        let unasked_for = self.asked_at.elapsed();
        let pause = match unasked_for < ATTENTION {
            true => (unasked_for / 16).max(QUICKEST_RETRY),
            false => UNATTENDED_RETRY,
        };
        self.due = (has_failed || self.has_lapsed).then(|| Instant::now() + pause);
    }
}

impl Check {
    /// The start of a sentence about its probe.
    fn subject(self) -> &'static str {
        match self {
            Self::Listening | Self::Accepting => "a connection to its port",
            Self::Http => "ready_http",
            Self::Command => "ready_command",
        }
    }
}

fn record_change(work: &mut Work, finding: Finding) -> io::Result<()> {
    // The room that was set aside for the final status must not go to this line.
    file::reserve(work.log, work.log.metadata()?.len(), 2 * ATTEMPT_BYTES)?;
    let failure = finding.err().map(|reason| clip(&reason));
    work.record(Event::Rechecked { at_us: now_us(), failure })
}

fn has_only_its_port(spec: &RunSpec) -> bool {
    spec.ready_http.is_none() && spec.ready_command.is_none()
}

fn count_holders(port: u16, runner: &RunnerContext, tree: &Tree) -> usize {
    let listeners = Listeners::seen_by(runner.pid);
    let holds_it = |member| listeners.held_by(&[member]).iter().any(|at| at.port() == port);
    tree.members().into_iter().filter(|&member| holds_it(member)).count()
}
