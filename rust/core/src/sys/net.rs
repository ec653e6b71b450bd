//! TCP ports: whether one is free, and who listens where.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketType, sockopt};

use super::processes::{self, Process};

/// Listening sockets, by the name that they have among a process's open files.
pub struct Listeners(HashMap<PathBuf, SocketAddr>);

impl Listeners {
    /// All that are in the network of `pid`.
    pub fn seen_by(pid: i32) -> Self {
        #[cfg(target_os = "linux")]
        if Self::network_of(pid) == Self::network_of(std::process::id() as i32)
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

    pub fn has_port(&self, port: u16) -> bool {
        self.0.values().any(|address| address.port() == port)
    }

    /// In the order of their ports.
    pub fn held_by(&self, processes: &[Process]) -> Vec<SocketAddr> {
        let files = processes.iter().flat_map(|process| processes::open_files(process.pid));
        let mut held: Vec<_> = files.filter_map(|(_, file)| self.0.get(&file).copied()).collect();
        held.sort_by_key(|address| (address.port(), address.ip()));
        held.dedup();
        held
    }
}

fn socket_name(inode: impl std::fmt::Display) -> PathBuf {
    format!("socket:[{inode}]").into()
}

fn parse_listener(line: &str) -> Option<(PathBuf, SocketAddr)> {
    const LISTEN: &str = "0A";
    let fields: Vec<&str> = line.split_ascii_whitespace().collect();
    let [_, local, _, LISTEN, _, _, _, _, _, inode, ..] = fields[..] else { return None };
    let (host, port) = local.split_once(':')?;

    // The kernel prints an address as 32-bit words in this machine's byte order.
    let word = |at| u32::from_str_radix(host.get(at..at + 8)?, 16).ok().map(u32::to_ne_bytes);
    let bytes = (0..host.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let host = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(bytes) => IpAddr::from(bytes),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?),
    };
    let address = SocketAddr::new(host, u16::from_str_radix(port, 16).ok()?);
    Some((socket_name(inode), address))
}

/// A process that listens on the port, if we may see it.
pub fn holder_of(port: u16) -> Option<Process> {
    let listeners = Listeners::seen_by(std::process::id() as i32);
    processes::all().find(|process| {
        listeners.held_by(std::slice::from_ref(process)).iter().any(|held| held.port() == port)
    })
}

fn socket_for(address: &SocketAddr) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = rustix::net::socket(family, SocketType::STREAM, None)?;
    rustix::io::fcntl_setfd(&socket, rustix::io::FdFlags::CLOEXEC)?;
    Ok(socket)
}

/// Whether something holds the port, on any address of IPv4 or IPv6.
pub fn is_taken(port: u16) -> bool {
    let bind = |host: IpAddr| -> io::Result<()> {
        let address = SocketAddr::new(host, port);
        let socket = socket_for(&address)?;
        // As servers do, so that the closed connections of an earlier one do not count.
        sockopt::set_socket_reuseaddr(&socket, true)?;
        Ok(rustix::net::bind(&socket, &address)?)
    };
    [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()]
        .into_iter()
        .any(|host| bind(host).is_err_and(|cause| cause.kind() == io::ErrorKind::AddrInUse))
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
