//! Messages on the private sockets between a client, its keeper and that keeper's runners.
//!
//! All three come from one build, which [`KeeperArgs::version`] checks. What any process may send to
//! any runner, across upgrades, is in [`crate::store::control`].

use std::os::fd::OwnedFd;

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::env_files::EnvFiles;
use crate::ids::Place;
use crate::os_text::OsText;
use crate::spec::{BatchOptions, Lifetime, RunSpec};
use crate::status::Tally;
use crate::store::address::Seat;
use crate::store::control::Action;
use crate::store::record::{Ended, Tuning};
use crate::sys::limits::SoftLimits;
use crate::sys::signal_settings::SignalSettings;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The argument of a keeper.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KeeperArgs {
    pub version: String,
    pub home: OsText,
    /// Whether pidfds and subreapers are to be used, and not just process groups.
    pub whole_tree: bool,
}

/// The argument of a runner.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunnerArgs {
    pub keeper_args: KeeperArgs,
    pub keeper: String,
    pub seat: u32,
    pub for_batch: bool,
    pub caller_limits: SoftLimits,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToKeeper {
    /// Start a runner on the attached socket.
    Lease,
    /// The same for a run that restarts. What its runner is given is attached after the socket.
    LeaseFor(Box<Job>),
    PruneIfDue,
    /// Run a batch, with the caller's environment attached.
    Open(Box<Opening>),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Opening {
    pub batch_id: String,
    /// The draft plan of a new batch, by file name. None reopens a finished batch.
    pub draft: Option<String>,
    pub place: Place,
    pub key: Option<String>,
    pub lifetime: Option<Lifetime>,
    pub spool: bool,
    pub tuning: Tuning,
    /// For a retry, the names of the only tasks that may run again.
    pub only: Option<Vec<String>>,
    pub env_files: Box<EnvFiles>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToRunner {
    /// A run with this id is likely to follow. Waking and making its empty record then overlap
    /// with the client's own preparations.
    Expect(String),
    /// The caller's environment is attached, and for a foreground run its three descriptors.
    Run(Box<Job>),
    /// As `Run`, from the keeper, for a service whose runner has died in this seat.
    Resume(Box<Job>),
    /// What all the tasks that follow have in common, with the environment and the ring attached.
    Join(Box<BatchContext>),
    /// If the task has an `env_file` of its own, its variables are attached as JSON.
    Task(Assignment),
    /// From a keeper, which must not use the FIFO: that could overtake the task itself.
    Control { task: u32, action: Action },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub run_id: String,
    pub place: Place,
    pub key: Option<String>,
    pub spec: RunSpec,
    pub spool: bool,
    /// The numbers of the descriptors that follow a foreground run's three.
    pub passed: Vec<i32>,
    /// The last descriptor is a file of the input. The spec's then only tells requests apart.
    pub has_staged_input: bool,
}

/// What `runward-shell` hands to its runner. It is never encoded, since the runner is a fork.
pub struct ShellCommand {
    pub job: Job,
    /// As for [`ToRunner::Run`].
    pub descriptors: Vec<OwnedFd>,
    /// The runner's end of the socket to the shell.
    pub link: OwnedFd,
    /// The host's, which the program inherits as it would have under bash.
    pub signals: SignalSettings,
    /// The program's standard input is a terminal that the shell has given up for it.
    pub takes_terminal: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct BatchContext {
    pub batch_id: String,
    pub workspace: String,
    pub options: BatchOptions,
    pub spool: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Assignment {
    pub task: u32,
    pub attempt: u32,
    /// Where the task's line is in the plan.
    pub line: (u64, u64),
    pub may_retry: bool,
    /// The workspace has a running limit, so the task counts as queued until it is `Admitted`.
    pub limited: bool,
    pub slot: u32,
}

/// What of a task's tree outlives the task.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Remains {
    /// They are gone when the runner is.
    Leftovers,
    /// Leftovers that are being stopped, because the task is to be retried.
    EndingLeftovers,
    Unkillable,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// The runner in this seat has the run: started, queued or failed to start.
    Taken(Seat),
    /// A batch has this id, or the run that a request turned out to repeat.
    Accepted(String),
    Refused(Error),
    /// The runner can take another run. The status that it has just stored, if any, is attached.
    Idle,
    /// To the shell: how its run has ended. A hang-up follows once the run's output has been sent.
    Ended(Box<Ended>),
    /// A task that was `limited` has started.
    Admitted,
    /// In a warm batch: the runner knows how its task starts. It says so for its first task, and
    /// for the first that has a template.
    Planned {
        has_template: bool,
    },
    /// The task has not started, because `preload` has failed for this reason.
    ImportFailed(String),
    Done {
        tally: Tally,
        again: bool,
        retiring: bool,
        /// The first of those that the task ended with.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        warning: Option<String>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        remains: Option<Remains>,
        /// Why a task of a warm batch was started cold.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        cold: Option<String>,
    },
}
