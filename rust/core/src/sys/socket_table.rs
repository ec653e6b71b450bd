//! The kernel's list of listening TCP sockets, as sock_diag(7) gives it.
//!
//! `/proc/net/tcp` walks the hash table of all connections, whose size follows the machine's
//! memory and which takes milliseconds even when it is empty. This asks for listeners alone.

use std::net::{IpAddr, SocketAddr};

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const TCP_LISTEN: u32 = 10;
/// The sizes of `nlmsghdr`, and of that with an `inet_diag_req_v2`.
const HEADER_BYTES: usize = 16;
const REQUEST_BYTES: usize = 72;
/// The most that the kernel sends at once.
const REPLY_BYTES: usize = 32 << 10;

/// Those of our own network, each with its inode. None where the kernel does not answer.
pub fn listeners() -> Option<Vec<(u32, SocketAddr)>> {
    let socket = rustix::net::socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        Some(netlink::SOCK_DIAG),
    )
    .ok()?;
    let (mut found, mut reply) = (Vec::new(), Vec::with_capacity(REPLY_BYTES));
    for family in [libc::AF_INET, libc::AF_INET6] {
        rustix::net::send(&socket, &request(family as u8), SendFlags::empty()).ok()?;
        let mut is_done = false;
        while !is_done {
            reply.clear();
            // Each part is ready by the time that the call before it returns.
            let room = rustix::buffer::spare_capacity(&mut reply);
            rustix::net::recv(&socket, room, RecvFlags::DONTWAIT).ok()?;
            is_done = parse_reply(&reply, &mut found)?;
        }
    }
    Some(found)
}

fn request(family: u8) -> [u8; REQUEST_BYTES] {
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16;
    let mut request = [0; REQUEST_BYTES];
    request[0..4].copy_from_slice(&(REQUEST_BYTES as u32).to_ne_bytes());
    request[4..6].copy_from_slice(&SOCK_DIAG_BY_FAMILY.to_ne_bytes());
    request[6..8].copy_from_slice(&flags.to_ne_bytes());
    request[16..18].copy_from_slice(&[family, libc::IPPROTO_TCP as u8]);
    request[20..24].copy_from_slice(&(1_u32 << TCP_LISTEN).to_ne_bytes());
    request
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

/// Returns whether the list has ended, or None for an error.
fn parse_reply(mut reply: &[u8], found: &mut Vec<(u32, SocketAddr)>) -> Option<bool> {
    loop {
        let len = u32::from_ne_bytes(field(reply, 0)?) as usize;
        let body = reply.get(HEADER_BYTES..len)?;
        match u16::from_ne_bytes(field(reply, 4)?) {
            SOCK_DIAG_BY_FAMILY => found.push(parse_socket(body)?),
            kind if i32::from(kind) == libc::NLMSG_DONE => {
                return (i32::from_ne_bytes(field(body, 0)?) == 0).then_some(true);
            }
            _ => return None,
        }

        reply = reply.get(len.next_multiple_of(4)..).unwrap_or_default();
        if reply.is_empty() {
            return Some(false);
        }
    }
}

/// From an `inet_diag_msg`.
fn parse_socket(body: &[u8]) -> Option<(u32, SocketAddr)> {
    let host = match i32::from(*body.first()?) {
        libc::AF_INET => IpAddr::from(field::<4>(body, 8)?),
        _ => IpAddr::from(field::<16>(body, 8)?),
    };
    let port = u16::from_be_bytes(field(body, 4)?);
    Some((u32::from_ne_bytes(field(body, 68)?), SocketAddr::new(host, port)))
}
