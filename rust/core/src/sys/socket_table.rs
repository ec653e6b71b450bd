//! The kernel's tables of sockets, as sock_diag(7) gives them.
//!
//! `/proc/net/tcp` walks the hash table of all connections, whose size follows the machine's
//! memory and which takes milliseconds even when it is empty. This asks for listeners alone, or
//! for one connection. Each function gives None where the kernel does not answer.

use std::net::{IpAddr, SocketAddr};

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const TCP_LISTEN: u32 = 10;
/// The sizes of `nlmsghdr`, `inet_diag_req_v2`, `unix_diag_req` and `unix_diag_msg`.
const HEADER_BYTES: usize = 16;
const TCP_REQUEST_BYTES: usize = 56;
const UNIX_REQUEST_BYTES: usize = 24;
const UNIX_MESSAGE_BYTES: usize = 16;
/// The most that the kernel sends at once.
const REPLY_BYTES: usize = 32 << 10;

#[derive(Debug)]
pub struct UnixListener {
    pub inode: u32,
    /// As it was bound. An abstract name begins with NUL.
    pub name: Vec<u8>,
    /// The lower half of its file's inode, and the major and minor number of that filesystem.
    pub file: Option<(u32, (u32, u32))>,
}

/// The TCP listeners of our own network, each with its inode.
pub fn listeners() -> Option<Vec<(u32, SocketAddr)>> {
    let requests = [libc::AF_INET, libc::AF_INET6].map(tcp_request);
    ask(&[&requests[0], &requests[1]], true, parse_tcp_socket)
}

pub fn unix_listeners() -> Option<Vec<UnixListener>> {
    const SHOW_NAME_AND_FILE: u32 = 3;
    let mut request = [0; UNIX_REQUEST_BYTES];
    request[0] = libc::AF_UNIX as u8;
    request[4..8].copy_from_slice(&(1_u32 << TCP_LISTEN).to_ne_bytes());
    request[12..16].copy_from_slice(&SHOW_NAME_AND_FILE.to_ne_bytes());
    ask(&[&request], true, parse_unix_socket)
}

/// The user whose socket at `from` is connected to `to`, over IPv4.
pub fn owner_of_connection(from: SocketAddr, to: SocketAddr) -> Option<u32> {
    let (SocketAddr::V4(from), SocketAddr::V4(to)) = (from, to) else { return None };
    let mut request = tcp_request(libc::AF_INET);
    request[8..10].copy_from_slice(&from.port().to_be_bytes());
    request[10..12].copy_from_slice(&to.port().to_be_bytes());
    request[12..16].copy_from_slice(&from.ip().octets());
    request[28..32].copy_from_slice(&to.ip().octets());
    // The interface is loopback, and any cookie will do.
    request[44..48].copy_from_slice(&1_u32.to_ne_bytes());
    request[48..56].fill(0xff);

    // With no such connection, the kernel answers with a listener on that port if there is one.
    let parse = |body: &[u8]| {
        // A socket that has been closed has no inode, and shows root as its user.
        let is_connection = u32::from(*body.get(1)?) != TCP_LISTEN && field(body, 68)? != [0; 4];
        field(body, 64).map(u32::from_ne_bytes).filter(|_| is_connection)
    };
    ask(&[&request], false, parse)?.pop()
}

fn tcp_request(family: i32) -> [u8; TCP_REQUEST_BYTES] {
    let mut request = [0; TCP_REQUEST_BYTES];
    request[0..2].copy_from_slice(&[family as u8, libc::IPPROTO_TCP as u8]);
    request[4..8].copy_from_slice(&(1_u32 << TCP_LISTEN).to_ne_bytes());
    request
}

fn ask<T>(
    requests: &[&[u8]],
    is_for_list: bool,
    parse: impl Fn(&[u8]) -> Option<T>,
) -> Option<Vec<T>> {
    let socket = rustix::net::socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        Some(netlink::SOCK_DIAG),
    )
    .ok()?;
    let flags = libc::NLM_F_REQUEST | if is_for_list { libc::NLM_F_DUMP } else { 0 };

    let (mut found, mut reply) = (Vec::new(), Vec::with_capacity(REPLY_BYTES));
    for request in requests {
        let mut header = [0; HEADER_BYTES];
        header[0..4].copy_from_slice(&((HEADER_BYTES + request.len()) as u32).to_ne_bytes());
        header[4..6].copy_from_slice(&SOCK_DIAG_BY_FAMILY.to_ne_bytes());
        header[6..8].copy_from_slice(&(flags as u16).to_ne_bytes());
        rustix::net::send(&socket, &[&header, *request].concat(), SendFlags::empty()).ok()?;

        let mut is_done = false;
        while !is_done {
            reply.clear();
            // Each part is ready by the time that the call before it returns.
            let room = rustix::buffer::spare_capacity(&mut reply);
            rustix::net::recv(&socket, room, RecvFlags::DONTWAIT).ok()?;
            is_done = parse_reply(&reply, &parse, &mut found)? || !is_for_list;
        }
    }
    Some(found)
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

/// Returns whether the list has ended, or None for an error.
fn parse_reply<T>(
    mut reply: &[u8],
    parse: impl Fn(&[u8]) -> Option<T>,
    found: &mut Vec<T>,
) -> Option<bool> {
    loop {
        let len = u32::from_ne_bytes(field(reply, 0)?) as usize;
        let body = reply.get(HEADER_BYTES..len)?;
        match u16::from_ne_bytes(field(reply, 4)?) {
            SOCK_DIAG_BY_FAMILY => found.push(parse(body)?),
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
fn parse_tcp_socket(body: &[u8]) -> Option<(u32, SocketAddr)> {
    let host = match i32::from(*body.first()?) {
        libc::AF_INET => IpAddr::from(field::<4>(body, 8)?),
        _ => IpAddr::from(field::<16>(body, 8)?),
    };
    let port = u16::from_be_bytes(field(body, 4)?);
    Some((u32::from_ne_bytes(field(body, 68)?), SocketAddr::new(host, port)))
}

/// From a `unix_diag_msg` and the attributes after it.
fn parse_unix_socket(body: &[u8]) -> Option<UnixListener> {
    const NAME: u16 = 0;
    const FILE: u16 = 1;
    const MINOR_BITS: u32 = 20;
    let inode = u32::from_ne_bytes(field(body, 4)?);
    let mut listener = UnixListener { inode, name: Vec::new(), file: None };

    let mut rest = body.get(UNIX_MESSAGE_BYTES..)?;
    while !rest.is_empty() {
        let len = usize::from(u16::from_ne_bytes(field(rest, 0)?));
        let value = rest.get(4..len)?;
        match u16::from_ne_bytes(field(rest, 2)?) {
            NAME => listener.name = value.to_vec(),
            FILE => {
                let [inode, device] = [field(value, 0)?, field(value, 4)?].map(u32::from_ne_bytes);
                listener.file = Some((inode, (device >> MINOR_BITS, device % (1 << MINOR_BITS))));
            }
            _ => {}
        }
        rest = rest.get(len.next_multiple_of(4)..).unwrap_or_default();
    }
    Some(listener)
}
