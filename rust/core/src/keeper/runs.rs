//! The keeper of a client's single runs. Jobs go straight from the client to a runner, so this
//! only starts runners and answers for those that die.

use std::os::fd::OwnedFd;

use super::runners::Runners;
use crate::Result;
use crate::protocol::{Report, ToKeeper};
use crate::sys::channel::Channel;
use crate::sys::poll::Poll;

#[derive(Clone, Copy, PartialEq)]
enum Wake {
    Signals,
    Client,
    Owner,
}

pub fn keep(mut runners: Runners, client: Channel, first_lease: Vec<OwnedFd>) -> Result<()> {
    lease(&mut runners, first_lease);
    let mut client = Some(client);
    while client.is_some() || !runners.is_empty() {
        let mut poll = Poll::new();
        poll.readable(Wake::Signals, &runners.inbox);
        if let Some(client) = &client {
            poll.readable(Wake::Client, client);
            poll.readable(Wake::Owner, &runners.owner);
        }
        let wakes: Vec<Wake> = poll.wait(runners.next_sweep()).collect();
        if wakes.contains(&Wake::Client) {
            match client
                .as_ref()
                .and_then(Channel::receive)
                .map(|frame| (frame.message, frame.descriptors))
            {
                Some((ToKeeper::Lease, links)) => lease(&mut runners, links),
                Some((ToKeeper::PruneIfDue, _)) => runners.prune_if_due(),
                Some((ToKeeper::Open(_), _)) | None => client = None,
            }
        } else if wakes.contains(&Wake::Owner) {
            client = None;
        }
        for departure in runners.departures() {
            runners.release(departure.seat);
        }
        if runners.inbox.told_to_quit() {
            client = None;
            runners.terminate_all();
        }
    }
    Ok(())
}

fn lease(runners: &mut Runners, links: Vec<OwnedFd>) {
    for link in links {
        if let Err(error) = runners.start_runner(&link, false) {
            let _ = Channel::from(link).send(&Report::Refused(error));
        }
    }
}
