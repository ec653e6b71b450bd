//! Readiness and health of one attempt. These checks take turns, so at most one of them is going.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use super::Finding;
use super::command_probe::CommandProbe;
use super::http_probe::HttpProbe;
use super::probe::Probe;
use super::recheck::Recheck;
use crate::os_text::OsText;
use crate::runner::context::RunnerContext;
use crate::runner::ending::tree::Tree;
use crate::runner::work::Work;
use crate::spec::{self, Port, RunSpec};
use crate::store::output::{self, Stored};
use crate::sys::net::Listeners;
use crate::sys::poll::Poll;
use crate::text::{Scanner, Source};

const QUICKEST_RETRY: Duration = Duration::from_millis(10);
const SLOWEST_RETRY: Duration = Duration::from_millis(500);
const SHORTEST_PROBE: Duration = Duration::from_secs(2);
const MAX_PROBE_TIME: Duration = Duration::from_secs(10);
const UNHEALTHY_AFTER: u32 = 3;

#[derive(Clone)]
enum Check {
    Output,
    Listening(u16),
    Http(String),
    Command(OsText),
}

pub enum Verdict {
    Ready,
    Unhealthy(String),
}

pub struct Checks {
    began: Instant,
    /// None once the attempt is ready.
    ready_by: Option<Instant>,
    /// What has yet to hold for readiness, or in this round of health. The last is next.
    remaining: Vec<Check>,
    /// When the next check may begin. None while output is awaited, or if nothing is left to do.
    due: Option<Instant>,
    probe: Option<Probe>,
    probe_began: Instant,
    /// The longest that a probe has taken to pass.
    slowest_pass: Duration,
    /// Present once the attempt is ready, if it has checks that can be repeated.
    recheck: Option<Recheck>,
    /// Present until `ready_output` has been printed.
    scanner: Option<Scanner>,
    listener: SocketAddr,
    failures: u32,
    /// When all checks last held.
    pub well_at: Instant,
    last_failure: String,
}

impl Checks {
    /// To be called before the attempt has printed anything.
    #[inline(never)]
    pub fn for_work(work: &Work) -> Option<Box<Self>> {
        let spec = Some(work.spec).filter(|spec| spec.is_service())?;
        let port = match spec.port {
            Some(Port::Number(port)) => Some(port),
            _ => None,
        };
        let mut scanner = spec.ready_output.as_ref().and_then(|text| Scanner::new(text).ok());
        if let Some(scanner) = &mut scanner {
            scanner.rewind([0, 1].map(|stream| work.outputs[stream].extent.produced));
        }

        let remaining = [
            spec.ready_command.clone().map(Check::Command),
            spec.ready_http.clone().map(Check::Http),
            port.filter(|_| spec.awaits_port != Some(false)).map(Check::Listening),
            scanner.as_ref().map(|_| Check::Output),
        ];
        let began = Instant::now();
        Some(Box::new(Self {
            began,
            ready_by: Some(began + ready_timeout(spec)),
            remaining: remaining.into_iter().flatten().collect(),
            due: Some(began),
            probe: None,
            probe_began: began,
            slowest_pass: Duration::ZERO,
            recheck: None,
            scanner,
            listener: (Ipv4Addr::LOCALHOST, port.unwrap_or_default()).into(),
            failures: 0,
            well_at: began,
            last_failure: String::new(),
        }))
    }

    pub fn watch<Label: Copy>(&self, poll: &mut Poll<Label>, label: Label) {
        self.probe.iter().for_each(|probe| probe.watch(poll, label));
        self.recheck.iter().for_each(|recheck| recheck.watch(poll, label));
    }

    pub fn next_timer(&self) -> Option<Instant> {
        let next = self.probe.as_ref().map(Probe::until).or(self.due);
        let recheck_at = self.recheck.as_ref().and_then(Recheck::next_timer);
        [next, self.ready_by, recheck_at].into_iter().flatten().min()
    }

    pub fn note_output(&mut self, runner: &RunnerContext, work: &Work) {
        if self.ready_by.is_none() {
            return;
        }
        // Servers say so when they are ready, which is a better moment to look than any timer's.
        self.due = self.due.map(|due| due.min(Instant::now() + QUICKEST_RETRY));

        let Some(scanner) = &mut self.scanner else { return };
        let address = &work.row.address;
        let mut has_printed = |stream| {
            let path = output::stream_path(&runner.home, address, &runner.seat, stream);
            let stored = Stored::open(&path, 0, address)?;
            scanner.advance(stream, &Source { stored: &stored, live: true })
        };
        if (0..2).any(|stream| has_printed(stream).unwrap_or(false)) {
            self.scanner = None;
            self.due = Some(Instant::now());
        }
    }

    /// Does what is due. After `Unhealthy` it is of no more use.
    pub fn advance(
        &mut self,
        runner: &RunnerContext,
        work: &mut Work,
        tree: &Tree,
    ) -> Option<Verdict> {
        if let Some(recheck) = &mut self.recheck {
            recheck.advance(runner, work, tree);
        }
        self.take_turns(runner, work, tree)
    }

    fn take_turns(&mut self, runner: &RunnerContext, work: &Work, tree: &Tree) -> Option<Verdict> {
        loop {
            let is_late = self.ready_by.is_some_and(|by| by <= Instant::now());
            let Some(check) = self.remaining.last().cloned() else {
                return self.end_round(runner, work.spec, tree);
            };
            match self.carry_on(&check, runner, work, tree) {
                Some(Ok(())) => {
                    self.remaining.pop();
                    self.last_failure.clear();
                    continue;
                }
                Some(Err(reason)) if self.ready_by.is_none() => {
                    return self.note_ill_health(&check, &reason, work.spec);
                }
                Some(Err(reason)) => {
                    self.last_failure = reason;
                    let pause = (self.began.elapsed() / 8).clamp(QUICKEST_RETRY, SLOWEST_RETRY);
                    self.due = Some(Instant::now() + pause);
                }
                None => {}
            }
            return is_late
                .then(|| Verdict::Unhealthy(self.why_not_ready(&check, runner, work, tree)));
        }
    }

    /// None if the check is not due, or its probe is still going.
    fn carry_on(
        &mut self,
        check: &Check,
        runner: &RunnerContext,
        work: &Work,
        tree: &Tree,
    ) -> Option<Finding> {
        if let Some(probe) = &mut self.probe {
            let finding = probe.finding()?;
            if finding.is_ok() {
                self.slowest_pass = self.slowest_pass.max(self.probe_began.elapsed());
            }
            self.probe = None;
            return Some(finding);
        }

        let now = Instant::now();
        self.due.filter(|&due| due <= now)?;
        let until = now
            + match self.ready_by {
                Some(_) => MAX_PROBE_TIME,
                None => health_interval(work.spec).clamp(SHORTEST_PROBE, MAX_PROBE_TIME),
            };
        let started = match check {
            Check::Output if self.scanner.is_none() => return Some(Ok(())),
            Check::Output => {
                self.due = None;
                return None;
            }
            Check::Listening(port) => return Some(self.find_listener(*port, runner, tree)),
            Check::Http(path) => HttpProbe::start(self.listener, path, until).map(Probe::Http),
            Check::Command(command) => {
                CommandProbe::start(command, work, runner, until).map(Probe::Command)
            }
        };
        match started {
            Ok(probe) => (self.probe, self.probe_began) = (Some(probe), now),
            Err(cause) => return Some(Err(format!("failed: {cause}"))),
        }
        None
    }

    /// A stranger on the port proves nothing, so the socket must be one of the tree's own.
    fn find_listener(&mut self, port: u16, runner: &RunnerContext, tree: &Tree) -> Finding {
        let listeners = Listeners::seen_by(runner.pid);
        let own = listeners
            .may_have_port(port)
            .then(|| listeners.of_run(runner.pid, &tree.members(), port));
        self.listener = own.flatten().ok_or_else(String::new)?;
        Ok(())
    }

    /// All checks have held. The next round is one of health.
    fn end_round(
        &mut self,
        runner: &RunnerContext,
        spec: &RunSpec,
        tree: &Tree,
    ) -> Option<Verdict> {
        (self.failures, self.well_at) = (0, Instant::now());
        self.plan_health(spec);
        self.ready_by.take()?;

        self.recheck = Recheck::new(spec, runner, tree, self.slowest_pass);
        Some(Verdict::Ready)
    }

    fn plan_health(&mut self, spec: &RunSpec) {
        let checks = [
            spec.health_command.clone().map(Check::Command),
            spec.health_http.clone().map(Check::Http),
        ];
        self.remaining = checks.into_iter().flatten().collect();
        self.due = (!self.remaining.is_empty()).then(|| Instant::now() + health_interval(spec));
    }

    fn note_ill_health(&mut self, check: &Check, reason: &str, spec: &RunSpec) -> Option<Verdict> {
        self.failures += 1;
        self.plan_health(spec);
        let field = if matches!(check, Check::Http(_)) { "health_http" } else { "health_command" };
        (self.failures >= UNHEALTHY_AFTER).then(|| {
            Verdict::Unhealthy(format!(
                "{field} failed {UNHEALTHY_AFTER} times in a row, and last {reason}"
            ))
        })
    }

    fn why_not_ready(
        &self,
        check: &Check,
        runner: &RunnerContext,
        work: &Work,
        tree: &Tree,
    ) -> String {
        let failure = if self.last_failure.is_empty() { "did not end" } else { &self.last_failure };
        let reason = match check {
            Check::Output => "it has not printed ready_output".to_owned(),
            Check::Http(_) => format!("ready_http {failure}"),
            Check::Command(_) => format!("ready_command {failure}"),
            Check::Listening(port) => {
                match Listeners::seen_by(runner.pid).held_by(&tree.members()).first() {
                    Some(other) => {
                        format!("it listens on port {}, and not on {port}", other.port())
                    }
                    None => format!("it does not listen on port {port}"),
                }
            }
        };
        let seconds = ready_timeout(work.spec).as_secs_f64();
        format!("ready_timeout_s: not ready after {seconds} s: {reason}")
    }
}

/// 0 stands for no limit, as it does for every other time-out.
fn ready_timeout(spec: &RunSpec) -> Duration {
    let seconds = spec.ready_timeout_s();
    spec::seconds(if seconds > 0.0 { seconds } else { f64::MAX })
}

fn health_interval(spec: &RunSpec) -> Duration {
    spec::seconds(spec.health_interval_s())
}
