//! The family of `socket`, `bind`, `listen`, `connect` and `sendto`.
//!
//! The broker connects the caller's socket itself, to its own copy of the address. It never lets a
//! `connect` through, since the caller could swap the address or the socket after the verdict.
//! `docs/design/network.md` gives the reasons for each choice.

mod datagrams;
mod dialling;
mod holding;
mod listeners;
mod unix;
mod verdict;

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::rc::Rc;

use rustix::io::{Errno, Result};
use rustix::net::sockopt;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketType};

use self::dialling::{Attempt, Dial};
use self::holding::Made;
use self::listeners::{Marks, Project};
use self::unix::SocketFile;
use self::verdict::Verdict;
use super::files::Files;
use super::serving::{Answer, Caller};
use crate::sandbox::Setting;
use crate::sandbox::network::Reach;
use crate::status::DenialKind;
use crate::sys::net::{self, Listeners};
use crate::sys::socket_table::{self, UnixListener};
use crate::sys::sockets::{self, Address};

/// What one sandbox's sockets may do.
pub struct Permits {
    reach: Reach,
    project: Project,
    /// A socket that is named here may be connected to, whoever listens on it.
    writable: Vec<PathBuf>,
}

impl Permits {
    pub fn new(setting: &Setting) -> std::io::Result<Self> {
        let writable = setting.spec.writable.iter().flatten();
        Ok(Self {
            reach: Reach::of(setting.spec),
            project: Project::new(setting.home, &setting.layout.project, setting.proxy_inode)?,
            writable: writable.map(|path| path.as_path().to_owned()).collect(),
        })
    }
}

/// What the broker remembers of one tree's sockets.
#[derive(Default)]
pub struct Sockets {
    made: Made,
    marks: Marks,
}

impl Sockets {
    /// None for a call of another family.
    pub fn answer(&mut self, caller: &Caller, permits: &Permits, files: &Files) -> Option<Answer> {
        let answer = match caller.call.number {
            libc::SYS_socket => self.made.make(caller, !permits.reach.hosts.is_open()),
            libc::SYS_sendto => Ok(datagrams::send(caller, &self.made)),
            libc::SYS_bind => self.bind(caller, &permits.reach, files),
            libc::SYS_listen => self.listen(caller, permits),
            libc::SYS_connect => self.connect(caller, permits),
            _ => return None,
        };
        Some(answer.unwrap_or_else(|cause| Answer::Done(Err(cause))))
    }

    /// It is safe to let this call through. Binding alone opens nothing, and Landlock judges the
    /// making of a socket's file.
    fn bind(&mut self, caller: &Caller, reach: &Reach, files: &Files) -> Result<Answer> {
        let given = address_at(caller, 1).unwrap_or_default();
        let answer = match Address::parse(&given) {
            Address::Path(path) => {
                let is_bare = !path.contains(&b'/');
                // In `$TMPDIR` it needs no copy of the socket, and after a failed try there is none.
                let bind = |directory: &_, name: &_| {
                    let socket = self.made.hold(caller)?;
                    caller.confirm()?;
                    unix::bind(&socket, directory, name, is_bare)
                };
                files.create_with(caller, path, bind)?
            }
            Address::Internet(at) if reach.is_closed && !reach.ports.contains(&at.port()) => {
                return Err(Errno::ACCESS);
            }
            _ => Answer::LetThrough,
        };
        self.made.release(caller);
        Ok(answer)
    }

    fn listen(&mut self, caller: &Caller, permits: &Permits) -> Result<Answer> {
        if !sockets::can_copy_descriptors() {
            // Every TCP socket of the tree was tied to loopback when we made it.
            let inode = holding::inode_in(caller)?;
            caller.confirm()?;
            self.marks.add(&permits.project, inode);
            self.made.release(caller);
            return Ok(Answer::LetThrough);
        }

        let socket = self.made.hold(caller)?;
        caller.confirm()?;
        let is_remote = sockopt::socket_domain(&socket)? != AddressFamily::UNIX;
        let tie = || match is_remote && !permits.reach.hosts.is_open() {
            true => sockets::tie_to_loopback(socket.as_fd()).map_err(|_| Errno::ACCESS),
            false => Ok(()),
        };

        // The port of `bind` can be swapped after the verdict, and `listen` picks one if none is set.
        if is_remote && permits.reach.is_closed {
            let own = SocketAddr::try_from(rustix::net::getsockname(&socket)?)?;
            if !permits.reach.ports.contains(&own.port()) {
                return Err(Errno::ACCESS);
            }
        }

        tie()?;
        self.marks.add(&permits.project, holding::inode_of(&socket)?);
        rustix::net::listen(&socket, caller.call.int(1))?;
        // Another thread may have bound it to a link-local address meanwhile, which unties it.
        tie().inspect_err(|_| _ = rustix::net::shutdown(&socket, rustix::net::Shutdown::Both))?;
        Ok(Answer::Done(Ok(0)))
    }

    fn connect(&mut self, caller: &Caller, permits: &Permits) -> Result<Answer> {
        let socket = Rc::new(self.made.hold(caller)?);
        let given = address_at(caller, 1)?;
        let family = sockopt::socket_domain(&socket)?;
        let is_internet = [AddressFamily::INET, AddressFamily::INET6].contains(&family);
        let is_stream = sockopt::socket_type(&socket)? == SocketType::STREAM;
        let as_given = || -> Dial {
            let given = given.clone();
            Box::new(move |socket| sockets::connect_as_given(socket, &given))
        };

        let dial = match (family, Address::parse(&given)) {
            (AddressFamily::NETLINK, _) | (_, Address::Nothing) => as_given(),
            (AddressFamily::UNIX, Address::Path(path)) => self.to_file(caller, permits, path)?,
            (AddressFamily::UNIX, Address::Abstract(name)) => {
                let listeners = socket_table::unix_listeners().ok_or(Errno::ACCESS)?;
                if !self.are_ours(permits, &listeners, |it| it.name == name)? {
                    let name = String::from_utf8_lossy(&name[1..]);
                    return Err(refuse(caller, DenialKind::Connect, &format!("@{name}")));
                }
                as_given()
            }
            (_, Address::Internet(to)) if is_internet && is_stream => {
                let to = verdict::pinned(to);
                self.judge_tcp(caller, permits, to)?;
                Box::new(move |socket: BorrowedFd| rustix::net::connect(socket, &to))
            }
            (_, Address::Internet(_)) if is_internet && permits.reach.hosts.is_open() => as_given(),
            (_, Address::Internet(to)) if is_internet => {
                return Err(datagrams::refuse_connection(caller, to));
            }
            _ => return Err(Errno::INVAL),
        };

        caller.confirm()?;
        let first = Attempt::make(&socket, &dial)?;
        // A datagram socket can be connected again, and closing it tells nobody anything.
        let has_begun =
            first.must_wait() || matches!(first.result, Ok(()) | Err(Errno::INPROGRESS));
        if (is_stream || !is_internet) && has_begun {
            self.made.note_dialled(&socket);
        }
        match first.must_wait() {
            true => dialling::wait(socket, dial, is_internet),
            false => Ok(Answer::Done(first.result.map(|()| 0))),
        }
    }

    fn judge_tcp(&self, caller: &Caller, permits: &Permits, to: SocketAddr) -> Result<()> {
        let Permits { reach, project, .. } = permits;
        let own = match reach.hosts.is_open() && !to.ip().is_loopback() {
            true => net::own_addresses().map_err(|_| Errno::ACCESS)?,
            false => Vec::new(),
        };
        let host = to.ip().to_canonical();
        let refuse_port = || {
            let shown = SocketAddr::new(host, to.port()).to_string();
            Err(refuse(caller, DenialKind::Connect, &shown))
        };

        match verdict::on_connection(reach, to, &own) {
            Verdict::Allow => Ok(()),
            Verdict::RefuseHost => Err(refuse(caller, DenialKind::Host, &host.to_string())),
            Verdict::RefusePort => refuse_port(),
            Verdict::AskWhoListens => {
                let all = Listeners::seen_by(std::process::id() as i32);
                let there = all.with_inodes().filter(|(_, at)| verdict::may_accept(*at, to));
                let inodes: Vec<_> = there.map(|(inode, _)| inode).collect();
                if inodes.is_empty() {
                    // Nothing was kept from the caller, which may be waiting for its own server.
                    return Err(Errno::CONNREFUSED);
                }
                let are_ours = inodes.iter().all(|&inode| self.marks.includes(project, inode));
                if are_ours || project.has_service_on(to.port()) { Ok(()) } else { refuse_port() }
            }
        }
    }

    fn to_file(&self, caller: &Caller, permits: &Permits, path: &[u8]) -> Result<Dial> {
        let file = SocketFile::open(caller.call.thread, path)?;
        let real = file.real_path();
        if unix::is_optional(&real) && !permits.writable.contains(&real) {
            return Err(Errno::ACCESS);
        }

        let is_allowed = permits.writable.contains(&real)
            || match socket_table::unix_listeners() {
                Some(all) => self.are_ours(permits, &all, |it| file.is_served_by(it))?,
                None => false,
            };
        if !is_allowed {
            return Err(refuse(caller, DenialKind::Connect, &real.to_string_lossy()));
        }
        Ok(Box::new(move |socket| {
            rustix::net::connect(socket, &SocketAddrUnix::new(file.pinned_path())?)
        }))
    }

    /// Whether all the listeners that match belong to the project. It fails if there are none.
    fn are_ours(
        &self,
        permits: &Permits,
        listeners: &[UnixListener],
        matches: impl Fn(&UnixListener) -> bool,
    ) -> Result<bool> {
        let mut there = listeners.iter().filter(|it| matches(it)).peekable();
        there.peek().ok_or(Errno::CONNREFUSED)?;
        Ok(there.all(|it| self.marks.includes(&permits.project, it.inode)))
    }
}

/// The address that the argument at `position` points to. The next argument is its length.
fn address_at(caller: &Caller, position: usize) -> Result<Vec<u8>> {
    match usize::try_from(caller.call.int(position + 1)) {
        Ok(len @ 1..=sockets::MAX_ADDRESS_BYTES) => {
            caller.call.bytes(caller.call.arguments[position], len)
        }
        _ => Err(Errno::INVAL),
    }
}

fn refuse(caller: &Caller, kind: DenialKind, what: &str) -> Errno {
    caller.denials.note(kind, what);
    Errno::ACCESS
}
