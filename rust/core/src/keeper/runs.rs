//! The keeper of a client's single runs. Jobs go straight from the client to a runner, so this
//! only starts runners and answers for those that die.

use super::runners::Runners;
use super::services::Services;
use crate::Result;
use crate::protocol::{Report, ToKeeper};
use crate::sys::channel::{Channel, Frame};
use crate::sys::poll::Poll;

#[derive(Clone, Copy, PartialEq)]
enum Wake {
    Signals,
    Client,
    Owner,
}

pub fn keep(mut runners: Runners, client: Channel, first_lease: Frame<ToKeeper>) -> Result<()> {
    let mut services = Services::default();
    lease(&mut runners, &mut services, first_lease);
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
            match client.as_ref().and_then(Channel::receive) {
                Some(Frame { message: ToKeeper::PruneIfDue, .. }) => runners.prune_if_due(),
                Some(Frame { message: ToKeeper::Open(_), .. }) | None => client = None,
                Some(frame) => lease(&mut runners, &mut services, frame),
            }
        } else if wakes.contains(&Wake::Owner) {
            client = None;
        }
        let mut resume = |runners: &mut Runners, seat| services.resume(runners, seat);
        for departure in runners.departures_unless(&mut resume) {
            services.forget(departure.seat);
            runners.release(departure.seat);
        }
        if runners.inbox.told_to_quit() {
            client = None;
            runners.terminate_all();
        }
    }
    Ok(())
}

fn lease(runners: &mut Runners, services: &mut Services, frame: Frame<ToKeeper>) {
    let mut descriptors = frame.descriptors.into_iter();
    let Some(link) = descriptors.next() else { return };
    match (runners.start_runner(&link, false), frame.message) {
        (Ok(seat), ToKeeper::LeaseFor(job)) => {
            services.remember(runners, seat, job, frame.body, descriptors.collect());
        }
        (Ok(_), _) => {}
        (Err(error), _) => _ = Channel::from(link).send(&Report::Refused(error)),
    }
}
