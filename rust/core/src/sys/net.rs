//! TCP ports: whether one is free, and who listens where.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketType, sockopt};

use super::host;
use super::processes::{self, Process};

/// Listening sockets, by the name that they have among a process's open files.
/// On macOS this is empty, because each process is asked for its own there.
pub struct Listeners(HashMap<PathBuf, SocketAddr>);

impl Listeners {
    /// All that are in the network of `pid`.
    pub fn seen_by(pid: i32) -> Self {
        #[cfg(target_os = "linux")]
        if (!host::has_own_proc()
            || Self::network_of(pid) == Self::network_of(std::process::id() as i32))
            && let Some(found) = super::socket_table::listeners()
        {
            return Self(found.into_iter().map(|(inode, at)| (socket_name(inode), at)).collect());
        }
        Self::read_from_proc(pid)
    }

    /// The same for all processes that share a network namespace.
    pub fn network_of(pid: i32) -> Option<u64> {
        std::fs::metadata(format!("/proc/{pid}/ns/net")).ok().map(|found| found.ino())
    }

    fn read_from_proc(pid: i32) -> Self {
        let tables =
            ["tcp", "tcp6"].map(|name| std::fs::File::open(format!("/proc/{pid}/net/{name}")));
        let lines = tables.into_iter().flatten().flat_map(|table| BufReader::new(table).lines());
        Self(lines.map_while(Result::ok).filter_map(|line| parse_listener(&line)).collect())
    }

    #[cfg(target_os = "linux")]
    pub fn with_inodes(&self) -> impl Iterator<Item = (u32, SocketAddr)> {
        self.0.iter().filter_map(|(name, &address)| Some((inode_in_name(name)?, address)))
    }

    /// The cheap question that comes before [`Listeners::of_run`]: does anyone listen there at all?
    pub fn may_have_port(&self, port: u16) -> bool {
        cfg!(not(target_os = "linux")) || on_port(self.0.values().copied(), port).is_some()
    }

    /// Where the run that `runner` supervises listens on the port.
    pub fn of_run(&self, runner: i32, members: &[Process], port: u16) -> Option<SocketAddr> {
        // Without `/proc`, Linux does not say whose a socket is, so any listener has to count.
        if cfg!(target_os = "linux") && !host::has_own_proc() {
            return on_port(self.0.values().copied(), port);
        }
        on_port(self.held_by(members), port).or_else(|| {
            // Where the members are only the program's group, a server may have left that group.
            let mut descendants = Vec::new();
            processes::visit_descendants(runner, |_| false, |one, _| descendants.push(*one));
            on_port(self.held_by(&descendants), port)
        })
    }

    /// In the order of their ports.
    pub fn held_by(&self, processes: &[Process]) -> Vec<SocketAddr> {
        #[cfg(target_os = "linux")]
        let listeners =
            |pid| processes::open_files(pid).filter_map(|(_, file)| self.0.get(&file).copied());
        #[cfg(not(target_os = "linux"))]
        let listeners = super::libproc::listeners;

        let mut held: Vec<_> =
            processes.iter().flat_map(|process| listeners(process.pid)).collect();
        held.sort_by_key(|address| (address.port(), address.ip()));
        held.dedup();
        held
    }
}

fn on_port(addresses: impl IntoIterator<Item = SocketAddr>, port: u16) -> Option<SocketAddr> {
    addresses.into_iter().find(|address| address.port() == port)
}

fn socket_name(inode: impl std::fmt::Display) -> PathBuf {
    format!("socket:[{inode}]").into()
}

/// From the name that a socket has among a process's open files.
#[cfg(target_os = "linux")]
pub fn inode_in_name(name: &std::path::Path) -> Option<u32> {
    name.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
}

fn parse_listener(line: &str) -> Option<(PathBuf, SocketAddr)> {
    const LISTEN: &str = "0A";
    let fields: Vec<&str> = line.split_ascii_whitespace().collect();
    let [_, local, _, LISTEN, _, _, _, _, _, inode, ..] = fields[..] else { return None };
    Some((socket_name(inode), parse_address(local)?))
}

fn parse_address(text: &str) -> Option<SocketAddr> {
    let (host, port) = text.split_once(':')?;

    // The kernel prints an address as 32-bit words in this machine's byte order.
    let word = |at| u32::from_str_radix(host.get(at..at + 8)?, 16).ok().map(u32::to_ne_bytes);
    let bytes = (0..host.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let host = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(bytes) => IpAddr::from(bytes),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?),
    };
    Some(SocketAddr::new(host, u16::from_str_radix(port, 16).ok()?))
}

/// A process that listens on the port, if we may see it.
pub fn holder_of(port: u16) -> Option<Process> {
    let listeners = Listeners::seen_by(std::process::id() as i32);
    processes::all().find(|process| on_port(listeners.held_by(&[*process]), port).is_some())
}

/// The user whose socket at `from` is connected to `to`, if both are on this machine.
pub fn owner_of_connection(from: SocketAddr, to: SocketAddr) -> Option<u32> {
    #[cfg(target_os = "linux")]
    if let Some(owner) = super::socket_table::owner_of_connection(from, to) {
        return Some(owner);
    }

    let is_at = |text, wanted: SocketAddr| {
        parse_address(text)
            .is_some_and(|it| (it.ip().to_canonical(), it.port()) == (wanted.ip(), wanted.port()))
    };
    let tables = ["tcp", "tcp6"].map(|name| std::fs::read_to_string(format!("/proc/net/{name}")));
    tables.iter().flatten().flat_map(|table| table.lines()).find_map(|line| {
        let fields: Vec<&str> = line.split_ascii_whitespace().collect();
        let [_, local, remote, _, _, _, _, user, _, inode, ..] = fields[..] else { return None };
        user.parse().ok().filter(|_| inode != "0" && is_at(local, from) && is_at(remote, to))
    })
}

/// The addresses of this machine's interfaces.
pub fn own_addresses() -> io::Result<Vec<IpAddr>> {
    let (mut first, mut found) = (std::ptr::null_mut(), Vec::new());
    // SAFETY: the list is read before it is freed, and each address as its family's type.
    unsafe {
        super::check(libc::getifaddrs(&raw mut first))?;
        for entry in std::iter::successors(first.as_ref(), |entry| entry.ifa_next.as_ref()) {
            match entry.ifa_addr.as_ref().map(|address| i32::from(address.sa_family)) {
                Some(libc::AF_INET) => {
                    let address = entry.ifa_addr.cast::<libc::sockaddr_in>().read_unaligned();
                    found.push(IpAddr::from(address.sin_addr.s_addr.to_ne_bytes()));
                }
                Some(libc::AF_INET6) => {
                    let address = entry.ifa_addr.cast::<libc::sockaddr_in6>().read_unaligned();
                    found.push(IpAddr::from(address.sin6_addr.s6_addr));
                }
                _ => {}
            }
        }
        libc::freeifaddrs(first);
    }
    Ok(found)
}

fn socket_for(address: &SocketAddr) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = rustix::net::socket(family, SocketType::STREAM, None)?;
    rustix::io::fcntl_setfd(&socket, rustix::io::FdFlags::CLOEXEC)?;
    Ok(socket)
}

/// Whether something holds the port, on any address of IPv4 or IPv6.
pub fn is_taken(port: u16) -> bool {
    let is_refused = |host: IpAddr, reuses: bool| {
        let address = SocketAddr::new(host, port);
        let bound = socket_for(&address).and_then(|socket| {
            sockopt::set_socket_reuseaddr(&socket, reuses)?;
            Ok(rustix::net::bind(&socket, &address)?)
        });
        bound.is_err_and(|cause| cause.kind() == io::ErrorKind::AddrInUse)
    };
    let everywhere = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
    let loopback = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];

    // Servers reuse addresses, so that the closed connections of an earlier one do not count.
    // On macOS such a bind is refused only if the very same address is held.
    if everywhere.into_iter().chain(loopback).any(|host| is_refused(host, true)) {
        return true;
    }

    // What is left there is a listener on one other address, or only closed connections.
    cfg!(not(target_os = "linux"))
        && everywhere.into_iter().any(|host| is_refused(host, false))
        && holder_of(port).is_some()
}

/// Begins a connection to one of this machine's listeners. It turns writable once that is settled.
pub fn connect(mut listener: SocketAddr) -> io::Result<TcpStream> {
    match listener.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => listener.set_ip(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => listener.set_ip(Ipv6Addr::LOCALHOST.into()),
        _ => {}
    }
    let stream = TcpStream::from(socket_for(&listener)?);
    stream.set_nonblocking(true)?;
    match rustix::net::connect(&stream, &listener) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(stream),
        Err(cause) => Err(cause.into()),
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn a_connection_that_has_been_closed_has_no_owner() {
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = std::net::TcpStream::connect(server.local_addr().unwrap()).unwrap();
        let (from, to) = (client.local_addr().unwrap(), client.peer_addr().unwrap());
        assert_eq!(owner_of_connection(from, to), Some(rustix::process::geteuid().as_raw()));

        // Another test may fork, and its child has a copy of the socket until it executes.
        drop(client);
        std::io::copy(&mut server.accept().unwrap().0, &mut std::io::sink()).unwrap();
        let is_ownerless = |_| {
            std::thread::sleep(std::time::Duration::from_millis(1));
            owner_of_connection(from, to).is_none()
        };
        assert!((0..100).any(is_ownerless));
    }

    #[test]
    fn the_quick_list_and_proc_agree_on_more_listeners_than_one_reply_holds() {
        let hosts = ["127.0.0.1:0", "[::1]:0"].into_iter().cycle().take(700);
        let held: Vec<_> = hosts.filter_map(|host| TcpListener::bind(host).ok()).collect();
        let mut expected: Vec<_> = held.iter().map(|each| each.local_addr().unwrap()).collect();
        expected.sort_by_key(|address| (address.port(), address.ip()));

        let me = processes::look_up(std::process::id() as i32).unwrap();
        for listeners in [Listeners::seen_by(me.pid), Listeners::read_from_proc(me.pid)] {
            let mut found = listeners.held_by(&[me]);
            // Other tests share this process.
            found.retain(|address| expected.contains(address));
            assert_eq!(found, expected);
        }
    }
}
