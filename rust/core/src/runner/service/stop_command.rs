//! The `stop_command` of one attempt, and what to say if it does not succeed.

use std::time::Instant;

use super::command_probe::CommandProbe;
use crate::runner::context::RunnerContext;
use crate::runner::start::{confining, scratch};
use crate::runner::work::Work;
use crate::spec::RunSpec;
use crate::sys::poll::Poll;

#[derive(Default)]
pub struct StopCommand {
    probe: Option<CommandProbe>,
    pub warning: Option<String>,
}

impl StopCommand {
    pub fn start(&mut self, runner: &RunnerContext, work: &Work, until: Instant) {
        let Some(command) = &work.spec.stop_command else { return };
        match CommandProbe::start(command, work, runner, until) {
            Ok(probe) => self.probe = Some(probe),
            Err(cause) => self.warn(&format!("could not be run: {cause}")),
        }
    }

    /// For an attempt whose runner died. Returns any warning.
    pub fn make_up(runner: &mut RunnerContext, work: &Work) -> Option<String> {
        work.spec.stop_command.as_ref()?;
        let mut command = Self::default();
        match confining::prepare(runner, work).and_then(|()| scratch::prepare(runner, work)) {
            Ok(()) => command.start(runner, work, Instant::now() + work.spec.kill_after()),
            Err(cause) => command.warn(&format!("could not be run: {cause}")),
        }
        while command.is_running() && !command.has_just_ended() {
            let mut poll = Poll::new();
            command.watch(&mut poll, ());
            poll.wait(command.until()).for_each(drop);
        }
        let unremoved = scratch::remove(runner);
        command.warning.or(unremoved)
    }

    pub fn is_running(&self) -> bool {
        self.probe.is_some()
    }

    pub fn until(&self) -> Option<Instant> {
        self.probe.as_ref().map(|probe| probe.until)
    }

    pub fn watch<Label: Copy>(&self, poll: &mut Poll<Label>, label: Label) {
        if let Some(probe) = &self.probe {
            poll.readable(label, probe);
        }
    }

    pub fn has_just_ended(&mut self) -> bool {
        let Some(finding) = self.probe.as_mut().and_then(CommandProbe::finding) else {
            return false;
        };
        self.probe = None;
        if let Err(reason) = finding {
            self.warn(&reason);
        }
        true
    }

    /// For when the tree is signalled. `is_skipped` means that the ending went straight to KILL.
    pub fn cut_short(&mut self, spec: &RunSpec, is_skipped: bool) {
        if self.probe.take().is_some() {
            self.warn("did not end in time");
        } else if is_skipped && spec.stop_command.is_some() {
            self.warn("was not run, since kill_after_s was 0");
        }
    }

    fn warn(&mut self, problem: &str) {
        self.warning = Some(format!("stop_command {problem}; what it stops may still be running."));
    }
}
