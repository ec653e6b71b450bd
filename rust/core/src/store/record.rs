//! The lines of a run's record and of a batch's journal.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Write};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::address::Seat;
use crate::ids::Place;
use crate::inherited::Digests;
use crate::os_text::OsText;
use crate::spec::{RunSpec, Stdin};
use crate::status::{Denial, Enforced, Outcome, Tally, now_us};

/// Room for all the lines that one attempt appends. Error texts are clipped to fit.
pub const ATTEMPT_BYTES: u64 = 2048;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Line {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub task: Option<u32>,
    /// For a line about a whole batch, its round.
    pub attempt: u32,
    pub event: Event,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    Accepted(Box<Accepted>),
    Started(Started),
    Ready {
        at_us: u64,
    },
    /// The repeated checks have begun to fail, or with no `failure`, hold again.
    Rechecked {
        at_us: u64,
        failure: Option<String>,
    },
    /// No attempt may follow, whoever supervises the run from here on.
    StopRequested,
    Stopping,
    InputClosed,
    /// All that a single run's sandbox has refused this attempt so far.
    Denied(Vec<Denial>),
    Ended(Ended),
    Opened(Box<Opened>),
    Added(Box<Added>),
    Tuned(Tuning),
    Prioritized {
        priority: i32,
    },
    /// Every queued task ends as `tally`, but for those that runners already hold.
    Halted {
        at_us: u64,
        tally: Tally,
        except: Vec<u32>,
        error: Option<String>,
        /// It is `max_successes` that has been reached.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        satisfied: bool,
    },
    /// Watched files have changed while this attempt was yet to start, and it starts for that.
    Changed {
        files: String,
    },
    /// Of a whole round, or of one attempt of a single run.
    Warned {
        text: String,
    },
    /// On Ray, it comes before a chunk of tasks leaves for its node.
    Handed(Handed),
    /// On Ray, these tasks have come back without having started.
    Returned {
        tasks: Vec<u32>,
    },
    Closed {
        at_us: u64,
    },
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Opened {
    pub keeper: String,
    pub keeper_pid: i32,
    #[serde(default)]
    pub tuning: Tuning,
    /// The only tasks that are queued again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub only: Option<BTreeSet<u32>>,
    /// Of the inherited variables that the first round's commands name, or that a retry accepts.
    #[serde(default, skip_serializing_if = "Digests::is_empty")]
    pub digests: Digests,
    /// In place of those in format 2: the names of all that the first round inherited.
    #[serde(default, skip_serializing)]
    pub inherited: BTreeSet<String>,
}

/// `count` tasks, the first with the index `first`, are in the plan from the byte `from`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Added {
    pub at_us: u64,
    pub first: u32,
    pub count: u32,
    pub from: u64,
    /// The fingerprints of the key and of the request.
    pub key: String,
    pub request: String,
    /// For a batch's first task, the start of its command.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub close: bool,
    /// Of the inherited variables that these tasks are the first to name.
    #[serde(default, skip_serializing_if = "Digests::is_empty")]
    pub digests: Digests,
}

/// New settings for a batch. What it leaves out stays as it is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tuning {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub open: Option<bool>,
    /// 0 pauses the round.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub concurrency: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout_s: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_failures: Option<u32>,
    /// Inherited variables that a retry is to use as they are now.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub accept_env: Vec<String>,
    /// The batch stays open, and yet this round ends when it has no task left.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub until_empty: bool,
}

/// Tasks that one node of a cluster runs as the local batch `id`, `width` at a time.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Handed {
    pub id: String,
    pub node_id: String,
    pub width: u32,
    pub tasks: Vec<u32>,
}

/// Written before the program is spawned.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Accepted {
    pub at_us: u64,
    pub place: Place,
    pub seat: Seat,
    pub runner_pid: i32,
    pub request: Request,
}

/// The part of a request that statuses show. Environment and input are not in it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Request {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub argv: Option<Vec<OsText>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub command: Option<OsText>,
    pub cwd: Option<OsText>,
    pub stdin: Stdin,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub priority: Option<i32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub labels: Option<Box<RawValue>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub title: Option<OsText>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shell_host: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner_pid: Option<i32>,
    /// For a run that nobody asked for: the run or task whose leftovers it took over.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub leftovers_of: Option<String>,
    /// The number that `port` came to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    /// For a single run: all else that a restart needs, unless that is among the `unstored`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fields: Option<Box<RunSpec>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unstored: Vec<String>,
    /// Of the inherited variables that a single run's commands name.
    #[serde(default, skip_serializing_if = "Digests::is_empty")]
    pub digests: Digests,
}

impl From<&RunSpec> for Request {
    fn from(spec: &RunSpec) -> Self {
        Self {
            name: spec.name.clone(),
            argv: spec.argv.clone(),
            command: spec.command.clone(),
            cwd: spec.directory().cloned(),
            stdin: spec.stdin.unwrap_or_default(),
            priority: spec.priority,
            labels: spec.labels.clone(),
            title: spec.title.clone(),
            shell_host: spec.shell_host.clone(),
            owner_pid: spec.owner_pid,
            ..Self::default()
        }
    }
}

impl Request {
    pub fn restartable(spec: &RunSpec, port: Option<u16>) -> Self {
        let contents = [
            ("env", !spec.env.is_empty()),
            ("input", spec.input.is_some()),
            ("files", spec.files.is_some()),
            // A policy judges a restart by its `argv`, which would then name another program.
            ("executable", spec.executable.is_some()),
        ];
        let unstored = contents.into_iter().filter(|(_, is_given)| *is_given);
        let fields = RunSpec {
            name: None,
            argv: None,
            command: None,
            cwd: spec.start_in.as_ref().and(spec.cwd.clone()),
            start_in: spec.start_in.clone(),
            cwd_link: spec.cwd_link.clone(),
            pins_cwd: spec.pins_cwd,
            env_file_stamp: spec.env_file_stamp.clone(),
            cwd_in_session: spec.cwd_in_session.clone(),
            env: Vec::new(),
            env_from_file: None,
            input: None,
            files: None,
            executable: None,
            routes: None,
            ..spec.canonical()
        };
        Self {
            port,
            fields: Some(Box::new(fields)),
            unstored: unstored.map(|(name, _)| name.to_owned()).collect(),
            ..spec.into()
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Started {
    pub at_us: u64,
    pub pid: i32,
    pub runner_pid: i32,
    pub seat: Seat,
    pub whole_tree: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deadline_us: Option<u64>,
    /// Where in their files standard output and standard error begin.
    pub output_at: [u64; 2],
    /// For a single run's later attempts: how much had been printed before, our mark included.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub printed_before: Option<[u64; 2]>,
    /// For a run whose `cwd` was given through a link: where that led for this attempt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cwd: Option<OsText>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scratch_path: Option<OsText>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub warm: Option<bool>,
    /// The pids of the runner's children that are no part of this tree.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub templates: Vec<i32>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub enforced: Vec<Enforced>,
    /// For as long as it runs. Its ending has all of its own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Ended {
    pub outcome: Outcome,
    pub tree_clean: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub at_us: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signal: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub errno: Option<i32>,
    /// None if the program never ran, or if its runner died.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub denied: Vec<Denial>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub leftovers_run_id: Option<String>,
    /// Its runner died, and another has seen to its `stop_command`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub was_taken_up: bool,
    /// Another attempt follows.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub again: bool,
    /// With `again`, for a single run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restart: Option<Restarting>,
    /// The watched files for whose change it was ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub changed: Option<String>,
    /// Why a watched run has been given up until its next change.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub given_up: Option<String>,
    /// Why a task of a warm batch was started cold.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cold: Option<String>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Restarting {
    pub at_us: u64,
    /// Automatic restarts since the run last recovered.
    pub in_a_row: u32,
    pub by_hand: bool,
    /// The next attempt is not due at `at_us`, but when a watched file changes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub awaits_change: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    pub duration_us: u64,
    pub cpu_us: u64,
    pub max_rss_bytes: u64,
    pub leftovers_killed: u32,
    pub produced: [u64; 2],
    pub kept: [u64; 2],
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_error: Option<String>,
}

impl Ended {
    /// For work whose program never ran.
    pub fn unstarted(outcome: Outcome, error: Option<String>) -> Self {
        Self { outcome, tree_clean: true, at_us: Some(now_us()), error, ..Self::default() }
    }

    /// For a run whose runner died while its keeper lived.
    pub fn lost(tree_clean: bool) -> Self {
        Self { tree_clean, ..Self::unstarted(Outcome::Lost, Some("its runner died".into())) }
    }

    /// For a run that nobody supervises any more. This is never stored: readers conclude it.
    pub fn abandoned() -> Self {
        let error = "its supervision died, or the machine restarted";
        Self { outcome: Outcome::Lost, error: Some(error.into()), ..Self::default() }
    }

    pub fn tally(&self) -> Tally {
        match self.outcome {
            Outcome::Exited if self.exit_code == Some(0) => Tally::Succeeded,
            Outcome::Stopped => Tally::Stopped,
            Outcome::Skipped => Tally::Skipped,
            Outcome::Lost => Tally::Lost,
            _ => Tally::Failed,
        }
    }
}

/// The newline in front seals off whatever a torn write left behind, and no proper prefix of a
/// JSON object parses, so a line is read whole or not at all.
pub fn encode(lines: &[Line]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(512);
    bytes.push(b'\n');
    for line in lines {
        serde_json::to_writer(&mut bytes, line).expect("lines serialize");
        bytes.push(b'\n');
    }
    bytes
}

/// One write, so that the lines of several processes never mix.
pub fn append(mut file: &File, lines: &[Line]) -> io::Result<()> {
    file.write_all(&encode(lines))
}

/// None for a torn line, and for an event that a later version added.
pub fn parse(line: &[u8]) -> Option<Line> {
    if line.is_empty() { None } else { serde_json::from_slice(line).ok() }
}

pub fn parse_all(bytes: &[u8]) -> impl Iterator<Item = Line> {
    bytes.split(|&byte| byte == b'\n').filter_map(parse)
}

/// Shortens a text that goes into an error, so that the line still fits the space set aside.
pub fn clip(text: &str) -> String {
    const KEPT: usize = 200;
    let printable = |character: char| if character.is_control() { '?' } else { character };
    let mut clipped: String = text.chars().take(KEPT).map(printable).collect();
    if text.chars().nth(KEPT).is_some() {
        clipped.push_str("...");
    }
    clipped
}
