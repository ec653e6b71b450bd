//! How the broker comes to hold the socket that a caller names by its number.
//!
//! Usually it copies the descriptor. Where that is denied, as in Docker, the broker makes each
//! socket itself, and keeps a copy until the socket is bound or connected. It cannot keep one for
//! longer, or the caller's `close` would neither free the port nor end the connection.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::{Rc, Weak};

use rustix::io::{Errno, Result};
use rustix::net::{SocketType, sockopt};

use crate::sandbox::broker::serving::{Answer, Caller};
use crate::sys::{net, sockets};

/// Sockets that were closed unused stay among the copies, so the oldest make way.
const MAX_REMEMBERED: usize = 256;

pub fn inode_of(socket: impl AsFd) -> Result<u32> {
    Ok(rustix::fs::fstat(socket)?.st_ino as u32)
}

/// The inode of the socket that is the call's first argument.
pub fn inode_in(caller: &Caller) -> Result<u32> {
    let link = format!("/proc/{}/fd/{}", caller.call.thread, caller.call.int(0));
    let target = std::fs::read_link(link).map_err(|_| Errno::BADF)?;
    net::inode_in_name(&target).ok_or(Errno::NOTSOCK)
}

/// The sockets that the broker has made for a tree, by inode.
#[derive(Default)]
pub struct Made(VecDeque<(u32, Kept)>);

enum Kept {
    Unused(OwnedFd),
    /// It is held only for as long as a `connect` waits on it.
    Dialled(Weak<OwnedFd>),
}

impl Made {
    /// Answers `socket`.
    pub fn make(&mut self, caller: &Caller, is_for_loopback: bool) -> Result<Answer> {
        let [family, kind, protocol] = [0, 1, 2].map(|position| caller.call.int(position));
        let must_keep = !sockets::can_copy_descriptors();
        // Binding to a link-local IPv6 address unties a socket, and we would not hold it to see.
        if must_keep && is_for_loopback && family == libc::AF_INET6 {
            return Err(Errno::AFNOSUPPORT);
        }

        let socket = sockets::make(family, kind, protocol)?;
        if is_for_loopback && [libc::AF_INET, libc::AF_INET6].contains(&family) {
            sockets::tie_to_loopback(socket.as_fd())?;
            if sockopt::socket_type(&socket)? != SocketType::STREAM {
                sockets::cut_off(socket.as_fd())?;
            }
        }
        if must_keep {
            let copy = rustix::io::fcntl_dupfd_cloexec(&socket, 0)?;
            self.0.push_front((inode_of(&socket)?, Kept::Unused(copy)));
            self.0.truncate(MAX_REMEMBERED);
        }

        let closes_on_exec = kind & libc::SOCK_CLOEXEC != 0;
        Ok(Answer::Opened { file: socket, closes_on_exec, is_program: false })
    }

    /// The socket that is the call's first argument.
    pub fn hold(&self, caller: &Caller) -> Result<OwnedFd> {
        if sockets::can_copy_descriptors() {
            return sockets::copy_from(caller.call.thread, caller.call.int(0));
        }
        let inode = inode_in(caller)?;
        match self.0.iter().find(|(known, _)| *known == inode) {
            Some((_, Kept::Unused(socket))) => rustix::io::fcntl_dupfd_cloexec(socket, 0),
            Some((_, Kept::Dialled(socket))) => {
                rustix::io::fcntl_dupfd_cloexec(socket.upgrade().ok_or(Errno::ISCONN)?, 0)
            }
            None => Err(Errno::OPNOTSUPP),
        }
    }

    pub fn note_dialled(&mut self, socket: &Rc<OwnedFd>) {
        if !self.0.is_empty()
            && let Ok(inode) = inode_of(socket)
        {
            self.0
                .iter_mut()
                .filter(|(known, _)| *known == inode)
                .for_each(|it| it.1 = Kept::Dialled(Rc::downgrade(socket)));
        }
    }

    /// Forgets the socket that is the call's first argument.
    pub fn release(&mut self, caller: &Caller) {
        if !self.0.is_empty()
            && let Ok(inode) = inode_in(caller)
        {
            self.0.retain(|(known, _)| *known != inode);
        }
    }
}
