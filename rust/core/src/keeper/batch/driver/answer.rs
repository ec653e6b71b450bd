//! The answer to the client that has started a batch, which waits for the imports of `preload`.

use std::time::{Duration, Instant};

use super::Keeper;
use crate::Error;
use crate::keeper::batch::events::Event;
use crate::protocol::Report;
use crate::status::Outcome;
use crate::store::record::Ended;
use crate::sys::channel::Channel;

/// After this long the client gets its batch, whose `error` then tells of a failed import.
const PATIENCE: Duration = Duration::from_secs(10);

/// Dropping it sends the answer.
pub struct AwaitedAnswer {
    client: Channel,
    report: Report,
    pub due: Instant,
}

impl AwaitedAnswer {
    pub fn new(client: Channel, batch_id: &str) -> Self {
        let report = Report::Accepted(batch_id.to_owned());
        Self { client, report, due: Instant::now() + PATIENCE }
    }

    fn is_refusal(&self) -> bool {
        matches!(self.report, Report::Refused(_))
    }
}

impl Drop for AwaitedAnswer {
    fn drop(&mut self) {
        // The batch goes on whether or not its caller is still there.
        let _ = self.client.send(&self.report);
    }
}

impl Keeper {
    pub(super) fn answer_unless_importing(&mut self) {
        let Some(awaited) = &self.awaited else { return };
        // A refusal is sent once the batch is over, so that nothing of it is left running.
        let may_be_importing = self.round.state.counts().running > 0;
        if !(may_be_importing || awaited.is_refusal()) || awaited.due <= Instant::now() {
            self.awaited = None;
        }
    }

    pub(super) fn note_plan(&mut self, has_template: bool) {
        self.has_imported |= has_template;
        self.awaited.take_if(|awaited| !awaited.is_refusal());
    }

    /// Until some template has done its imports, a failure ends the whole batch. Later it is that
    /// task's own, since tasks with another interpreter may be doing well.
    pub(super) fn fail_import(&mut self, task: u32, error: String) {
        if self.has_imported {
            let ended = Ended::unstarted(Outcome::ExecFailed, Some(error));
            self.step(Event::Ended(task, Box::new(ended)));
            return;
        }

        if let Some(awaited) = &mut self.awaited {
            let hint = "Install the module for the tasks' Python, or take it out of preload.";
            awaited.report = Report::Refused(Error::invalid(error.clone(), hint));
        }
        self.step(Event::Returned(task));
        self.step(Event::GiveUp(error));
    }
}
