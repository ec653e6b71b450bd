//! Waiting for work to finish, or for a condition.

mod readiness;

use std::time::{Duration, Instant};

use serde::Deserialize;

use self::readiness::Readiness;
use super::Client;
use super::kept::Kept;
use super::read::OutputWait;
use super::step::{Operation, Step, earliest, has_passed, to_json};
use super::watch::{LOOK_AGAIN, Watcher};
use crate::Result;
use crate::ids::Scope;
use crate::spec::seconds;
use crate::status::{State, Status};

/// Searching more new output than this is a slow step.
const QUICK_SCAN_BYTES: u64 = 256 << 10;

/// A wait for readiness ends if the run awaits a change, but no sooner than this after it began.
/// The caller may have saved a file just before, which the runner has yet to act on.
const TIME_TO_NOTICE_A_SAVE: Duration = Duration::from_millis(500);

#[derive(Deserialize)]
pub struct WaitRequest {
    pub id: String,
    /// None waits for as long as it takes.
    pub wait_s: Option<f64>,
    /// A pattern, looked for in what follows `cursor`.
    pub until_output: Option<String>,
    pub cursor: Option<String>,
    /// And only in what this attempt of a single run, or a later one, has printed. The default is
    /// the present attempt.
    pub from_attempt: Option<u32>,
    /// Look for the pattern in a finished run too, and wake on "output" if it is there.
    #[serde(default)]
    pub scan_finished: bool,
    pub until_port: Option<u16>,
    #[serde(default)]
    pub until_ready: bool,
    /// The caller may have programs run only in a sandbox, and a `ready_command` is one.
    #[serde(default)]
    pub is_sandboxed: bool,
    pub until_quiet_s: Option<f64>,
    /// Until more bytes than this are printed, or tasks finished. Quiet counts only after that.
    pub beyond: Option<u64>,
    /// The work counts as finished only once the leftovers that it has kept are gone too.
    #[serde(default)]
    pub with_kept: bool,
}

/// Its reply is `{status, woke_on}`.
pub struct Wait {
    watcher: Watcher,
    deadline: Option<Instant>,
    output: Option<OutputWait>,
    scan_finished: bool,
    port: Option<u16>,
    ready: Option<Readiness>,
    quiet: Option<Duration>,
    beyond: Option<u64>,
    kept: Option<Kept>,
    /// As it was at the last look.
    progress: u64,
    quiet_at: Option<Instant>,
    may_be_slow: bool,
    began: Instant,
}

impl Wait {
    pub fn new(scope: Scope, request: WaitRequest) -> Result<Self> {
        let output = request
            .until_output
            .map(|pattern| OutputWait::new(&pattern, request.cursor, request.from_attempt));
        Ok(Self {
            watcher: Watcher::new(scope, request.id),
            deadline: request.wait_s.map(|wait_s| Instant::now() + seconds(wait_s)),
            output: output.transpose()?,
            scan_finished: request.scan_finished,
            port: request.until_port,
            ready: request.until_ready.then(|| Readiness::new(request.is_sandboxed)),
            quiet: request.until_quiet_s.filter(|&quiet_s| quiet_s > 0.0).map(seconds),
            beyond: request.beyond,
            kept: request.with_kept.then(Kept::default),
            progress: 0,
            quiet_at: None,
            may_be_slow: false,
            began: Instant::now(),
        })
    }

    fn last_moment(&self) -> Option<Instant> {
        self.ready.as_ref().map_or(self.deadline, |ready| ready.extend(self.deadline))
    }

    fn needs_progress(&self) -> bool {
        self.output.is_some() || self.quiet.is_some() || self.beyond.is_some()
    }

    /// The condition that holds, by its name in `woke_on`.
    fn condition_met(
        &mut self,
        client: &Client,
        status: &mut Status,
    ) -> Result<Option<&'static str>> {
        let Watcher { scope, id, .. } = &self.watcher;
        let earlier = std::mem::replace(&mut self.progress, status.progress());

        if let Status::Run(run) = status
            && let Some(ready) = &mut self.ready
            && ready.holds(client, scope, run)?
        {
            return Ok(Some("ready"));
        }
        if let Some(output) = &mut self.output
            && client.has_printed(scope, id, output)?
        {
            return Ok(Some("output"));
        }
        if let Some(port) = self.port
            && client.is_listening(scope, id, port)?
        {
            return Ok(Some("port"));
        }
        if self.beyond.is_some_and(|beyond| self.progress <= beyond) {
            return Ok(None);
        }

        let Some(quiet) = self.quiet else { return Ok(self.beyond.map(|_| "output")) };
        // A run that has not started is not being quiet.
        if status.state() != State::Queued && (self.quiet_at.is_none() || self.progress != earlier)
        {
            self.quiet_at = Some(Instant::now() + quiet);
        }
        Ok(has_passed(self.quiet_at).then_some("quiet"))
    }
}

fn reply(status: &str, woke_on: &str) -> Result<Step> {
    Ok(Step::Done(format!(r#"{{"status":{status},"woke_on":"{woke_on}"}}"#)))
}

impl Operation for Wait {
    fn step(&mut self, client: &Client) -> Result<Step> {
        let (is_late, progress) = (has_passed(self.last_moment()), self.needs_progress());
        if let Some(status) = self.watcher.unfollow(client) {
            return reply(&status, "finished");
        }
        let awaits_only_end = !progress && self.port.is_none() && self.ready.is_none();
        if !is_late && awaits_only_end && self.watcher.follow(client).is_some() {
            return Ok(self.watcher.sleep(self.deadline));
        }

        let mut status = match is_late {
            true => self.watcher.look_last(client)?,
            false => self.watcher.look(client, progress, None)?.status,
        };
        let is_finished = status.state() == State::Finished;
        if let Some(kept) = self.kept.as_mut().filter(|_| is_finished) {
            kept.find(client, &status, None)?;
            match kept.next_unfinished(client, None)? {
                Some(_) if is_late => return reply(&to_json(&status), "timeout"),
                Some(watcher) => return Ok(watcher.sleep(self.deadline)),
                None => kept.update_tree_clean(&mut status),
            }
        }
        if is_finished && !(self.scan_finished && self.output.is_some()) {
            return reply(&to_json(&status), "finished");
        }

        let unread = status.progress().saturating_sub(self.progress);
        self.may_be_slow = !self.may_be_slow && self.output.is_some() && unread > QUICK_SCAN_BYTES;
        if self.may_be_slow {
            return Ok(Step::Slow);
        }

        if is_finished && let Some(output) = &mut self.output {
            let has_printed = client.has_printed(&self.watcher.scope, &self.watcher.id, output)?;
            return reply(&to_json(&status), if has_printed { "output" } else { "finished" });
        }

        let is_stuck = matches!(&status, Status::Run(run) if run.awaits_change.is_some())
            && (self.ready.is_some() || self.port.is_some());
        let give_up_at = is_stuck.then_some(self.began + TIME_TO_NOTICE_A_SAVE);
        let woke_on = self.condition_met(client, &mut status)?;
        let woke_on = woke_on.or(has_passed(give_up_at).then_some("awaits_change"));
        let is_late = is_late || (self.ready.is_some() && has_passed(self.last_moment()));
        if let Some(woke_on) = woke_on.or(is_late.then_some("timeout")) {
            return reply(&to_json(&status), woke_on);
        }
        // Nothing announces that a port has been opened.
        let probe_at = self.port.map(|_| Instant::now() + LOOK_AGAIN);
        let look_at = self.ready.as_ref().and_then(|ready| ready.look_at);
        Ok(self.watcher.sleep(earliest([
            self.last_moment(),
            self.quiet_at,
            probe_at,
            look_at,
            give_up_at,
        ])))
    }

    fn close(&mut self, client: &Client) {
        self.watcher.unfollow(client);
    }
}
