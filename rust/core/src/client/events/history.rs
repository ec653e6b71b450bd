//! The events of one run or batch, as its files tell them.

use serde::Serialize;

use crate::Result;
use crate::client::Client;
use crate::error::{Context, if_present};
use crate::status::{BatchStatus, RunStatus, State, Status};
use crate::store::news;
use crate::store::plan::Header;
use crate::store::record::{self, Ended, Event, Line};
use crate::store::run;

/// In the order in which they come within an attempt or a round.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Started,
    Ready,
    /// An attempt has ended, and another follows.
    Restarting,
    Ended,
}

/// An event's place among those of its work: the attempt or the round, and the kind.
pub type Mark = (u32, Kind);

#[derive(Debug, Serialize)]
pub struct Happening {
    pub event: Kind,
    pub at_us: u64,
    /// As of the event, but for its counts of bytes.
    pub status: Status,
    #[serde(skip)]
    pub attempt: u32,
}

impl Happening {
    pub fn mark(&self) -> Mark {
        (self.attempt, self.event)
    }

    fn of_run(event: Kind, at_us: u64, status: RunStatus) -> Self {
        Self { event, at_us, attempt: status.attempt, status: Status::Run(Box::new(status)) }
    }

    fn of_batch(event: Kind, at_us: u64, status: BatchStatus) -> Self {
        Self { event, at_us, attempt: status.round, status: Status::Batch(Box::new(status)) }
    }
}

impl Client {
    /// The events after `told`, of work that was last seen as `status`. An ending that nobody
    /// recorded is given the time `noticed_us`.
    pub(super) fn happenings(
        &self,
        status: Status,
        told: Option<Mark>,
        noticed_us: u64,
    ) -> Result<Vec<Happening>> {
        let mut found = match status {
            Status::Run(run) => self.of_run(*run, told, noticed_us)?,
            Status::Batch(batch) => self.of_batch(*batch, noticed_us)?,
        };
        found.retain(|happening| Some(happening.mark()) > told);
        Ok(found)
    }

    fn of_run(
        &self,
        now: RunStatus,
        told: Option<Mark>,
        noticed_us: u64,
    ) -> Result<Vec<Happening>> {
        let path = self.home.run_record(&now.run_id);
        let bytes = if_present(std::fs::read(&path)).at("read", &path)?.unwrap_or_default();
        let lines: Vec<Line> = record::parse_all(&bytes).collect();

        let mut found = Vec::new();
        let mut expected = told.map_or(1, |(attempt, _)| attempt + 1);
        for (index, line) in lines.iter().enumerate() {
            let (kind, at_us) = match &line.event {
                Event::Started(started) => (Kind::Started, started.at_us),
                Event::Ready { at_us } => (Kind::Ready, *at_us),
                Event::Ended(ended) if ended.again => {
                    (Kind::Restarting, ended.at_us.unwrap_or(noticed_us))
                }
                Event::Ended(_) => break,
                _ => continue,
            };
            if Some((line.attempt, kind)) <= told {
                continue;
            }

            let Some(mut status) = self.status_after(&now.run_id, &lines[..=index])? else { break };
            if line.attempt > expected {
                let last = line.attempt - 1;
                status.warnings.push(format!("Attempts {expected} to {last} are not on record."));
            }
            expected = line.attempt + 1;
            found.push(Happening::of_run(kind, at_us, status));
        }

        if now.state == State::Finished {
            found.push(Happening::of_run(Kind::Ended, now.ended_us.unwrap_or(noticed_us), now));
        }
        Ok(found)
    }

    /// If the last line is an ending before a restart, the status tells how that attempt ended.
    fn status_after(&self, run_id: &str, lines: &[Line]) -> Result<Option<RunStatus>> {
        let Some((last, earlier)) = lines.split_last() else { return Ok(None) };
        let (event, restart) = match &last.event {
            Event::Ended(ended) => {
                (Event::Ended(Ended { again: false, ..ended.clone() }), ended.restart)
            }
            other => (other.clone(), None),
        };
        let lines = earlier.iter().cloned().chain([Line { event, ..last.clone() }]);
        let Some(attempt) = run::from_lines(run_id, lines) else { return Ok(None) };

        let mut status = attempt.status(&self.home)?;
        status.attempt = last.attempt;
        let awaits_change = restart.is_some_and(|restart| restart.awaits_change);
        status.restart_us = restart.filter(|_| !awaits_change).map(|restart| restart.at_us);
        status.awaits_change = awaits_change.then_some(true);
        if let Some(ended) = &attempt.ended {
            let change = ended.changed.as_ref().map(|files| format!("{files} changed"));
            status.error = change.or(ended.given_up.clone()).or(status.error);
        }
        // The reason for the last restart has had an event of its own.
        status.warnings = attempt.ended.map(|ended| ended.warnings).unwrap_or_default();
        if restart.is_some_and(|restart| restart.by_hand) {
            status.error = Some("restarted by hand".to_owned());
        }
        Ok(Some(status))
    }

    fn of_batch(&self, now: BatchStatus, noticed_us: u64) -> Result<Vec<Happening>> {
        let (id, mut rounds) = (now.batch_id.clone(), Vec::new());
        let past = news::past_rounds(&self.home, &id);
        if now.round > 1
            && let Some(header) = Header::read(&self.home.batch(&id).plan())?
        {
            let kept = (1..now.round).filter_map(|round| past.get(&round));
            rounds.extend(kept.map(|past| past.summary.status(&id, &header)));
        }
        rounds.push(now);

        let reopened_us = |round: u32| past.get(&round).map(|past| past.reopened_us);
        let mut found = Vec::new();
        for status in rounds {
            let began_us = reopened_us(status.round - 1).unwrap_or(status.created_us);
            let begun = BatchStatus { outcome: None, error: None, ..status.clone() };
            found.push(Happening::of_batch(Kind::Started, began_us, begun));
            if status.state == State::Finished {
                let at_us = status.ended_us.or(reopened_us(status.round)).unwrap_or(noticed_us);
                found.push(Happening::of_batch(Kind::Ended, at_us, status));
            }
        }
        Ok(found)
    }
}
