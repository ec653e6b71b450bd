//! What callers are told about a run or a batch. Times are microseconds since the Unix epoch.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::os_text::OsText;
use crate::spec::Stdin;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    #[default]
    Queued,
    Running,
    Stopping,
    Finished,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Exited,
    Crashed,
    Killed,
    Stopped,
    Timeout,
    Limit,
    ExecFailed,
    Skipped,
    Unhealthy,
    #[default]
    Lost,
}

/// What the kernel confines of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Enforced {
    Files,
    ProtectedFiles,
    Signals,
    UnixSockets,
    Tcp,
    Hosts,
}

/// Something that a run's sandbox refused it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Denial {
    pub kind: DenialKind,
    pub what: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DenialKind {
    Write,
    Connect,
    Host,
    Signal,
}

macro_rules! run_status {
    ($($(#[$doc:meta])* $field:ident: $type:ty,)*) => {
        #[derive(Clone, Debug, Default, Serialize)]
        pub struct RunStatus {
            pub run_id: String,
            pub workspace: String,
            pub state: State,
            pub success: bool,
            pub attempt: u32,
            pub created_us: u64,
            pub stdin: Stdin,
            pub stdout_bytes: u64,
            pub stderr_bytes: u64,
            pub stdout_dropped_bytes: u64,
            pub stderr_dropped_bytes: u64,
            #[serde(skip_serializing_if = "Vec::is_empty")]
            pub warnings: Vec<String>,
            $(
                $(#[$doc])*
                #[serde(skip_serializing_if = "Option::is_none")]
                pub $field: Option<$type>,
            )*
        }
    };
}

run_status! {
    name: String,
    account: String,
    /// A task's position in its batch.
    index: u32,
    priority: i32,
    labels: Box<RawValue>,
    title: OsText,
    /// The agent's host, for a command of `runward-shell` and for what that has left.
    shell_host: String,
    owner_pid: i32,
    argv: Vec<OsText>,
    command: OsText,
    cwd: OsText,
    scratch_path: OsText,
    /// For a task of a warm batch: whether this attempt was forked from a template.
    warm: bool,
    outcome: Outcome,
    exit_code: i32,
    signal: String,
    error: String,
    errno: i32,
    pid: i32,
    runner_pid: i32,
    started_us: u64,
    deadline_us: u64,
    /// When the next attempt is due.
    restart_us: u64,
    /// How the attempt before this one ended, for a run that was restarted.
    previous_outcome: Outcome,
    previous_exit_code: i32,
    /// The watched files whose change has caused this attempt.
    changed: String,
    /// True while no attempt will start until a watched file changes, and else absent.
    awaits_change: bool,
    ready: bool,
    port: u16,
    ended_us: u64,
    duration_s: f64,
    cpu_s: f64,
    max_rss_bytes: u64,
    leftovers_killed: u32,
    /// The run that took over what this one left.
    leftovers_run_id: String,
    /// The run or task whose leftovers this one took over.
    leftovers_of: String,
    tree_clean: bool,
    sandbox_enforced: Vec<Enforced>,
    /// For a policy: true while a stop would run a `stop_command` outside any sandbox.
    has_unconfined_stop: bool,
    denied: Vec<Denial>,
    output_pruned: bool,
    output_error: String,
}

/// Which of a batch's counts a task falls under.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Tally {
    #[default]
    Queued,
    Running,
    Succeeded,
    Failed,
    Stopped,
    Skipped,
    Lost,
}

impl Tally {
    pub(crate) fn is_final(self) -> bool {
        !matches!(self, Self::Queued | Self::Running)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub queued: u32,
    pub running: u32,
    pub succeeded: u32,
    pub failed: u32,
    pub stopped: u32,
    pub skipped: u32,
    pub lost: u32,
}

impl Counts {
    pub(crate) fn of(&mut self, tally: Tally) -> &mut u32 {
        match tally {
            Tally::Queued => &mut self.queued,
            Tally::Running => &mut self.running,
            Tally::Succeeded => &mut self.succeeded,
            Tally::Failed => &mut self.failed,
            Tally::Stopped => &mut self.stopped,
            Tally::Skipped => &mut self.skipped,
            Tally::Lost => &mut self.lost,
        }
    }

    /// Tasks only ever move between counts, which is why the counts add up.
    pub(crate) fn shift(&mut self, from: Tally, to: Tally, tasks: u32) {
        *self.of(from) -= tasks;
        *self.of(to) += tasks;
    }

    pub(crate) fn unfinished(&self) -> u32 {
        self.queued + self.running
    }

    pub(crate) fn outcome(&self, stop_requested: bool) -> BatchOutcome {
        if stop_requested && self.stopped > 0 {
            BatchOutcome::Stopped
        } else if self.lost > 0 {
            BatchOutcome::Lost
        } else if self.failed + self.skipped + self.stopped > 0 {
            BatchOutcome::Failed
        } else {
            BatchOutcome::Completed
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BatchOutcome {
    Completed,
    Failed,
    Stopped,
    Lost,
}

#[derive(Clone, Debug, Serialize)]
pub struct BatchStatus {
    pub batch_id: String,
    pub workspace: String,
    pub account: Option<String>,
    pub state: State,
    pub outcome: Option<BatchOutcome>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// True while it waits for more tasks, and else absent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub open: Option<bool>,
    pub total: u32,
    #[serde(flatten)]
    pub counts: Counts,
    /// 0 while it is paused.
    pub concurrency: u32,
    /// 1, and one more for each retry of the batch.
    pub round: u32,
    /// The start of the first task's command, to tell batches apart in a list.
    pub command: String,
    pub cwd: Option<OsText>,
    pub created_us: u64,
    pub ended_us: Option<u64>,
    pub error: Option<String>,
    pub keeper_pid: Option<i32>,
    /// How many runs have taken over the leftovers of its tasks, in all rounds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub leftovers_kept: Option<u32>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub enum Status {
    Run(Box<RunStatus>),
    Batch(Box<BatchStatus>),
}

pub(crate) fn now_us() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_micros() as u64)
}
