//! What the broker does with a confined thread's sockets.

use std::ffi::c_int;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::OnceLock;

use rustix::io::{Errno, Result};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use super::notify::last_error;
use super::processes;

/// The size of `sockaddr_storage`.
pub const MAX_ADDRESS_BYTES: usize = 128;
/// The loopback interface has this number in every network namespace.
const LOOPBACK_INTERFACE: c_int = 1;

/// A `sockaddr`, as far as the broker tells them apart.
#[derive(Debug, PartialEq)]
pub enum Address<'a> {
    Internet(SocketAddr),
    Path(&'a [u8]),
    /// With its leading NUL.
    Abstract(&'a [u8]),
    /// `AF_UNSPEC`, which undoes a connection.
    Nothing,
    Other,
}

impl<'a> Address<'a> {
    pub fn parse(bytes: &'a [u8]) -> Self {
        Self::try_parse(bytes).unwrap_or(Self::Other)
    }

    fn try_parse(bytes: &'a [u8]) -> Option<Self> {
        let (family, rest) = bytes.split_first_chunk()?;
        let port = || Some(u16::from_be_bytes(*rest.first_chunk()?));
        Some(match i32::from(u16::from_ne_bytes(*family)) {
            libc::AF_UNSPEC => Self::Nothing,
            libc::AF_UNIX if *rest.first()? == 0 => Self::Abstract(rest),
            libc::AF_UNIX => Self::Path(rest.split(|&byte| byte == 0).next()?),
            libc::AF_INET => {
                let host = Ipv4Addr::from(*rest.get(2..)?.first_chunk::<4>()?);
                Self::Internet((host, port()?).into())
            }
            libc::AF_INET6 => {
                let host = Ipv6Addr::from(*rest.get(6..)?.first_chunk::<16>()?);
                let scope = rest.get(22..)?.first_chunk().map_or(0, |it| u32::from_ne_bytes(*it));
                Self::Internet(SocketAddrV6::new(host, port()?, 0, scope).into())
            }
            _ => return None,
        })
    }
}

fn outcome(result: c_int) -> Result<c_int> {
    if result == -1 { Err(last_error()) } else { Ok(result) }
}

/// Takes the arguments of `socket` as they are.
pub fn make(family: c_int, kind: c_int, protocol: c_int) -> Result<OwnedFd> {
    // SAFETY: the call takes no pointer, and its descriptor is new.
    unsafe {
        let made = outcome(libc::socket(family, kind | libc::SOCK_CLOEXEC, protocol))?;
        Ok(OwnedFd::from_raw_fd(made))
    }
}

pub fn connect_as_given(socket: BorrowedFd, address: &[u8]) -> Result<()> {
    let (start, len) = (address.as_ptr().cast(), address.len() as libc::socklen_t);
    // SAFETY: the kernel reads `len` bytes from `start`.
    outcome(unsafe { libc::connect(socket.as_raw_fd(), start, len) }).map(drop)
}

/// From then on the socket hears only loopback, whatever address it is bound to. Changing that
/// again needs `CAP_NET_RAW`. It fails for a socket that is tied to another interface.
pub fn tie_to_loopback(socket: BorrowedFd) -> Result<()> {
    const SO_BINDTOIFINDEX: c_int = 62;
    let (number, level) = (socket.as_raw_fd(), libc::SOL_SOCKET);
    let (mut interface, mut len): (c_int, libc::socklen_t) = (0, 4);
    let value = (&raw mut interface).cast();
    // SAFETY: the call is given an `int` and its size.
    outcome(unsafe { libc::getsockopt(number, level, SO_BINDTOIFINDEX, value, &raw mut len) })?;
    if interface == LOOPBACK_INTERFACE {
        return Ok(());
    }
    set_option(socket, SO_BINDTOIFINDEX, &LOOPBACK_INTERFACE)
}

/// From then on a UDP socket sends nothing and receives nothing. Neither can be undone.
pub fn cut_off(socket: BorrowedFd) -> Result<()> {
    // Linux reports that the socket has no peer, and shuts it all the same.
    match rustix::net::shutdown(socket, rustix::net::Shutdown::Write) {
        Ok(()) | Err(Errno::NOTCONN) => {}
        Err(cause) => return Err(cause),
    }

    // Shutting it for reading too would make each read return at once, and its reader spin.
    let mut drop_all = libc::sock_filter { code: libc::BPF_RET as u16, jt: 0, jf: 0, k: 0 };
    let program = libc::sock_fprog { len: 1, filter: &raw mut drop_all };
    set_option(socket, libc::SO_ATTACH_FILTER, &program)?;
    set_option(socket, libc::SO_LOCK_FILTER, &1)
}

fn set_option<T>(socket: BorrowedFd, option: c_int, value: &T) -> Result<()> {
    let (start, len) = (std::ptr::from_ref(value).cast(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the kernel only reads the value, and what the value points to.
    outcome(unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, option, start, len) })
        .map(drop)
}

/// Whether [`copy_from`] works. Docker's default profile denies it.
pub fn can_copy_descriptors() -> bool {
    static CAN: OnceLock<bool> = OnceLock::new();
    *CAN.get_or_init(|| {
        let ours = pidfd_open(rustix::process::getpid(), PidfdFlags::empty());
        ours.and_then(|it| pidfd_getfd(&it, it.as_raw_fd(), PidfdGetfdFlags::empty())).is_ok()
    })
}

/// A copy of one of a thread's descriptors.
pub fn copy_from(thread: i32, number: i32) -> Result<OwnedFd> {
    /// Known since Linux 6.9. Before that, only a whole process has a pidfd.
    const OF_A_THREAD: PidfdFlags = PidfdFlags::from_bits_retain(libc::O_EXCL as u32);
    let open = |pid: Option<i32>, flags| {
        pidfd_open(pid.and_then(Pid::from_raw).ok_or(Errno::SRCH)?, flags)
    };
    let pidfd = open(Some(thread), OF_A_THREAD)
        .or_else(|_| open(processes::process_of(thread), PidfdFlags::empty()))?;
    pidfd_getfd(pidfd, number, PidfdGetfdFlags::empty())
}
