//! UDP where the network is not open: a tree gets sockets that can neither send nor receive.
//!
//! Java and the C library need a UDP socket to ask about the machine's interfaces, and Gradle does
//! not start unless it can bind one.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::{SocketType, sockopt};

use super::{address_at, holding::Made};
use crate::sandbox::broker::serving::{Answer, Caller};
use crate::sandbox::denials::{DNS, UDP};
use crate::status::DenialKind;
use crate::sys::sockets::Address;

const DNS_PORT: u16 = 53;

fn is_datagram(socket: &OwnedFd) -> bool {
    sockopt::socket_type(socket) == Ok(SocketType::DGRAM)
}

/// Answers a `sendto` that names a peer. The broker sees it only to record a refusal, and can let
/// any other through, since no socket of the tree can send a datagram.
pub fn send(caller: &Caller, made: &Made) -> Answer {
    match Address::parse(&address_at(caller, 4).unwrap_or_default()) {
        Address::Internet(to) if made.hold(caller).is_ok_and(|socket| is_datagram(&socket)) => {
            note(caller, to);
            Answer::Done(Err(Errno::ACCESS))
        }
        _ => Answer::LetThrough,
    }
}

/// Returns the error for a `connect`. Programs also connect such a socket merely to learn a route,
/// so only a look-up is recorded.
pub fn refuse_connection(caller: &Caller, to: SocketAddr) -> Errno {
    if to.port() == DNS_PORT {
        note(caller, to);
    }
    Errno::ACCESS
}

fn note(caller: &Caller, to: SocketAddr) {
    let what = match to.port() {
        DNS_PORT => DNS.to_owned(),
        port => format!("{UDP}{}", SocketAddr::new(to.ip().to_canonical(), port)),
    };
    caller.denials.note(DenialKind::Connect, &what);
}
