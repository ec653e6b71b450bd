//! The keeper of a client's single runs. Jobs go straight from the client to a runner, so this
//! only starts runners and answers for those that die.

use std::os::fd::OwnedFd;

use super::crew::{Crew, Departure};
use crate::Result;
use crate::protocol::{Report, ToKeeper};
use crate::store::record::{self, Ended, Event, Line};
use crate::store::run;
use crate::sys::channel::Channel;
use crate::sys::file;
use crate::sys::poll::Poll;

#[derive(Clone, Copy, PartialEq)]
enum Wake {
    Signals,
    Client,
    Owner,
}

pub fn keep(mut crew: Crew, client: Channel, first_lease: Vec<OwnedFd>) -> Result<()> {
    lease(&mut crew, first_lease);
    let mut client = Some(client);
    while client.is_some() || !crew.is_empty() {
        let mut poll = Poll::new();
        poll.readable(Wake::Signals, &crew.inbox);
        if let Some(client) = &client {
            poll.readable(Wake::Client, client);
            poll.readable(Wake::Owner, &crew.owner);
        }
        let wakes: Vec<Wake> = poll.wait(crew.next_sweep()).collect();
        if wakes.contains(&Wake::Client) {
            match client
                .as_ref()
                .and_then(Channel::receive)
                .map(|frame| (frame.message, frame.descriptors))
            {
                Some((ToKeeper::Lease, links)) => lease(&mut crew, links),
                Some((ToKeeper::PruneIfDue, _)) => crew.prune_if_due(),
                Some((ToKeeper::Open(_), _)) | None => client = None,
            }
        } else if wakes.contains(&Wake::Owner) {
            client = None;
        }
        for departure in crew.departures() {
            record_loss(&crew, &departure);
            crew.release(departure.seat);
        }
        if crew.inbox.told_to_quit() {
            client = None;
            crew.dismiss();
        }
    }
    Ok(())
}

fn lease(crew: &mut Crew, links: Vec<OwnedFd>) {
    for link in links {
        if let Err(error) = crew.hire(&link, false) {
            let _ = Channel::from(link).send(&Report::Refused(error));
        }
    }
}

/// If this cannot be written, the run still reads as lost, without the proof of a clean tree.
fn record_loss(crew: &Crew, departure: &Departure) -> Option<()> {
    let run_id = &departure.row.as_ref()?.address.id;
    let attempt = run::read_record(&crew.home, run_id).ok()??;
    let was_its_own =
        attempt.seat.keeper == crew.seat.keeper && attempt.seat.number == departure.seat;
    (was_its_own && attempt.ended.is_none()).then_some(())?;
    let log = file::private().append(true).open(crew.home.run_record(run_id)).ok()?;
    let event = Event::Ended(Ended::lost(departure.tree_clean));
    record::append(&log, &[Line { task: None, attempt: 1, event }]).ok()
}
