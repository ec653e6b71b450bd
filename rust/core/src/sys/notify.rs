//! Seccomp's notifications: receiving a confined thread's system call, and answering it.

use std::cell::RefCell;
use std::ffi::{CString, c_long};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, Result};

use super::processes;

/// No page is smaller, so a read within such a block either works whole or fails whole.
const BLOCK_BYTES: u64 = 4096;

pub fn last_error() -> Errno {
    Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)
}

/// Once it is closed, each call that the filter would have sent to it fails with `ENOSYS`.
pub struct Listener(OwnedFd);

/// One system call, whose thread waits for the answer.
pub struct Call {
    id: u64,
    /// The calling thread. Whatever is learnt through this number holds only if
    /// [`Listener::is_waiting`] is true afterwards.
    pub thread: i32,
    pub number: c_long,
    pub arguments: [u64; 6],
    /// All that has been read of the caller's memory, by address.
    seen: RefCell<Vec<(u64, Vec<u8>)>>,
}

impl Listener {
    pub fn new(descriptor: OwnedFd) -> Self {
        const WAKE_ON_THE_SAME_CPU: usize = 1;
        // SAFETY: this request takes a number. A kernel before 6.6 refuses it, and is only slower.
        unsafe {
            let request = libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS;
            libc::ioctl(descriptor.as_raw_fd(), request, WAKE_ON_THE_SAME_CPU);
        }
        Self(descriptor)
    }

    /// # Safety
    /// `argument` must be of the type that `request` takes.
    unsafe fn request<T>(&self, request: libc::Ioctl, argument: &mut T) -> Result<i32> {
        // SAFETY: the caller vouches for the type, and the reference outlives the call.
        match unsafe { libc::ioctl(self.0.as_raw_fd(), request, &raw mut *argument) } {
            -1 => Err(last_error()),
            result => Ok(result),
        }
    }

    /// Blocks unless the listener is readable. None means that the caller has given up meanwhile.
    pub fn receive(&self) -> Option<Call> {
        // SAFETY: the kernel wants this structure, filled with zeroes.
        let found = unsafe {
            let mut found: libc::seccomp_notif = std::mem::zeroed();
            self.request(libc::SECCOMP_IOCTL_NOTIF_RECV, &mut found).ok()?;
            found
        };
        Some(Call {
            id: found.id,
            thread: found.pid as i32,
            number: found.data.nr.into(),
            arguments: found.data.args,
            seen: RefCell::default(),
        })
    }

    /// While the call waits its thread lives, so no other can have been given its number.
    pub fn is_waiting(&self, call: &Call) -> bool {
        // SAFETY: this request takes the id.
        unsafe { self.request(libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &mut { call.id }).is_ok() }
    }

    fn send(&self, call: &Call, val: i64, error: i32, flags: u32) -> Result<()> {
        let mut response = libc::seccomp_notif_resp { id: call.id, val, error, flags };
        // SAFETY: this request takes a response.
        unsafe { self.request(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut response).map(drop) }
    }

    /// Ends the call with a result. It fails with `ENOENT` if the call waits no more.
    pub fn finish(&self, call: &Call, result: Result<i64>) -> Result<()> {
        match result {
            Ok(value) => self.send(call, value, 0, 0),
            Err(cause) => self.send(call, 0, -cause.raw_os_error(), 0),
        }
    }

    /// If a signal waits for the caller, ends the call as the kernel ends a blocking one. It is then
    /// repeated or fails with `EINTR`, as the handler asks. Returns whether it has ended.
    pub fn yield_to_signal(&self, call: &Call) -> bool {
        /// The kernel replaces it as it delivers a signal. Without one, the program would see it.
        const ERESTARTSYS: i32 = 512;
        // The thread sleeps in state S, until a signal that must wait for us moves it to state D.
        let mut buffer = [0; 128];
        let stat = processes::read_small(&format!("/proc/{}/stat", call.thread), &mut buffer);
        let after_name = stat.and_then(|it| it.rsplit(|&byte| byte == b')').next());
        after_name.is_some_and(|it| it.starts_with(b" D"))
            && self.send(call, 0, -ERESTARTSYS, 0).is_ok()
    }

    /// Has the kernel make the call, with whatever the caller's memory holds by then.
    pub fn let_through(&self, call: &Call) -> Result<()> {
        self.send(call, 0, 0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32)
    }

    /// Gives the caller a copy of a descriptor, and returns its number there. With `finishes`,
    /// that number is also the call's result.
    pub fn give(
        &self,
        call: &Call,
        file: BorrowedFd,
        closes_on_exec: bool,
        finishes: bool,
    ) -> Result<i32> {
        let mut addition = libc::seccomp_notif_addfd {
            id: call.id,
            flags: if finishes { libc::SECCOMP_ADDFD_FLAG_SEND as u32 } else { 0 },
            srcfd: file.as_raw_fd() as u32,
            newfd: 0,
            newfd_flags: if closes_on_exec { libc::O_CLOEXEC as u32 } else { 0 },
        };
        // SAFETY: this request takes an addition.
        unsafe { self.request(libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut addition) }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Call {
    /// An argument of C's type `int`, whose upper half the kernel ignores.
    pub fn int(&self, position: usize) -> i32 {
        self.arguments[position] as i32
    }

    fn peek(&self, address: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0_u8; len];
        let ours = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: len };
        let theirs = libc::iovec { iov_base: address as *mut _, iov_len: len };
        // SAFETY: the kernel writes at most `len` bytes, into `bytes`.
        match unsafe { libc::process_vm_readv(self.thread, &ours, 1, &theirs, 1, 0) } {
            -1 => Err(last_error()),
            read if read as usize == len => Ok(bytes),
            _ => Err(Errno::FAULT),
        }
    }

    /// A copy of the caller's memory. The caller can change the original at any moment, so what
    /// is judged and what is used must be the same copy.
    pub fn bytes(&self, address: u64, len: usize) -> Result<Vec<u8>> {
        let bytes = self.peek(address, len)?;
        self.seen.borrow_mut().push((address, bytes.clone()));
        Ok(bytes)
    }

    /// Like [`Call::bytes`], for a path or a name.
    pub fn text(&self, address: u64) -> Result<CString> {
        const USUAL_BYTES: u64 = 256;
        let mut text = Vec::new();
        while text.len() < libc::PATH_MAX as usize {
            let from = address.wrapping_add(text.len() as u64);
            let len = USUAL_BYTES.min(BLOCK_BYTES - from % BLOCK_BYTES);
            text.extend(self.peek(from, len as usize)?);

            if let Ok(found) = std::ffi::CStr::from_bytes_until_nul(&text) {
                self.seen.borrow_mut().push((address, found.to_bytes_with_nul().to_vec()));
                return Ok(found.to_owned());
            }
        }
        Err(Errno::NAMETOOLONG)
    }

    /// Whether this is `earlier` once more, with the same bytes behind its pointers.
    pub fn repeats(&self, earlier: &Self) -> bool {
        let is_unchanged = |(address, bytes): &(u64, Vec<u8>)| {
            self.peek(*address, bytes.len()).is_ok_and(|now| now == *bytes)
        };
        (self.thread, self.number, self.arguments)
            == (earlier.thread, earlier.number, earlier.arguments)
            && earlier.seen.borrow().iter().all(is_unchanged)
    }

    /// For a call that repeats `earlier`, and that a signal may interrupt in its turn.
    pub fn in_place_of(self, earlier: Self) -> Self {
        Self { seen: earlier.seen, ..self }
    }
}

/// Whether we may call `process_vm_readv`, which the filters of some containers deny.
pub fn can_read_memory() -> bool {
    let (thread, byte) = (std::process::id() as i32, 0_u8);
    let own = Call { id: 0, thread, number: 0, arguments: [0; 6], seen: RefCell::default() };
    own.peek((&raw const byte).expose_provenance() as u64, 1).is_ok()
}

/// Whether a filter around this process has a listener already. The kernel allows only one.
pub fn is_listener_taken() -> bool {
    // SAFETY: the call takes no pointer.
    if unsafe { libc::prctl(libc::PR_GET_SECCOMP) } == 0 {
        return false;
    }

    // Only installing a filter can tell. It binds one thread, and ends with that thread.
    let install = || {
        let code = (libc::BPF_RET | libc::BPF_K) as u16;
        let mut step = libc::sock_filter { code, jt: 0, jf: 0, k: libc::SECCOMP_RET_ALLOW };
        let program = libc::sock_fprog { len: 1, filter: &raw mut step };
        let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
        let _ = rustix::thread::set_no_new_privs(true);
        // SAFETY: the kernel only reads the program, and the descriptor is new.
        unsafe {
            match libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) {
                -1 => last_error() == Errno::BUSY,
                listener => {
                    libc::close(listener as i32);
                    false
                }
            }
        }
    };
    std::thread::Builder::new().spawn(install).is_ok_and(|it| it.join().unwrap_or(false))
}
