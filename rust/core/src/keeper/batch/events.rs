//! What a driver tells a batch's state, and what the state has it do.
//!
//! A *holder* is the driver's own number for whatever runs a task.

use std::time::Duration;

use crate::status::Tally;
use crate::store::control::{Action, Termination};
use crate::store::record::Ended;

#[derive(Clone, Debug)]
pub enum Event {
    /// The holder has room for so many tasks.
    Room {
        holder: u32,
        tasks: usize,
    },
    /// The holder has helped itself to a task that the state has offered.
    Claimed {
        holder: u32,
        task: u32,
    },
    Started(u32),
    /// The attempt's end is in the journal, with `again` as its `may_retry` allowed.
    Stored {
        task: u32,
        tally: Tally,
        again: bool,
    },
    /// The attempt is over, and its end is not in the journal.
    Ended(u32, Box<Ended>),
    /// The attempt has certainly not begun, and its holder will not begin it.
    Returned(u32),
    Stop(Termination),
    /// An `attempt` of an earlier round means nothing.
    StopTask {
        task: u32,
        attempt: u32,
        how: Termination,
    },
    /// Running tasks go on, and no other starts.
    SkipTheRest,
    /// No more than the `busy` tasks could be started, for want of processes, memory or space.
    Shortage {
        busy: usize,
        cause: String,
    },
    /// The time of the latest [`Effect::SetTimer`] for it has passed.
    Timer(Timer),
    /// These are in the journal, and the batch has not halted.
    Added {
        count: u32,
        edges: Vec<(u32, u32)>,
        priorities: Vec<(u32, i32)>,
    },
    /// The batch finishes once it is empty.
    Close,
    /// 0 pauses.
    SetConcurrency(u32),
    SetPriority {
        task: u32,
        priority: i32,
    },
    /// Processes of the holder's task outlive it. This comes before the task's end.
    Remains {
        holder: u32,
    },
    /// Nobody watches over those any more.
    Departed {
        holder: u32,
        is_empty: bool,
    },
    /// Nothing can run, for this reason.
    GiveUp(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    /// To try more tasks at once, after a shortage.
    Throttle,
    /// The end of `start_delay_s`.
    Gap,
    /// The end of this task's `retry_delay_s`.
    Retry(u32),
}

#[derive(Clone, Debug)]
pub enum Effect {
    Start { attempt: Attempt, slot: u32 },
    Tell { holder: u32, task: u32, action: Action },
    SetTimer(Timer, Duration),
    Record(Record),
}

/// What goes into the journal.
#[derive(Clone, Debug)]
pub enum Record {
    Ended {
        task: u32,
        attempt: u32,
        ended: Box<Ended>,
    },
    /// Each task with the dependency that let it down.
    Skipped(Vec<(u32, u32)>),
    /// One line stands for all the tasks that will never start, however many they are.
    Halted {
        tally: Tally,
        except: Vec<u32>,
        error: Option<String>,
        satisfied: bool,
    },
    Warning(String),
}

#[derive(Clone, Copy, Debug)]
pub struct Attempt {
    pub task: u32,
    pub number: u32,
    /// Whether another attempt follows if this one fails and nobody has stopped it.
    pub may_retry: bool,
}
