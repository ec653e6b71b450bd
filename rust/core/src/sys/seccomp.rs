//! `no_network`: a filter under which only Unix and netlink sockets can be made.
//!
//! Unlike a network namespace, it needs no privilege, and root cannot step out of it.

#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
mod filter {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter};

    const AUDIT_ARCH: u32 = if cfg!(target_arch = "x86_64") { 0xc000_003e } else { 0xc000_00b7 };
    const X32_CALLS: u32 = 0x4000_0000;

    const fn step(code: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
        sock_filter { code: code as u16, jt, jf, k }
    }

    const LOAD: u32 = BPF_LD | BPF_W | BPF_ABS;
    /// Jumps count the steps to skip if true, and if false.
    static PROGRAM: [sock_filter; 12] = [
        step(LOAD, 4, 0, 0), // the calling convention
        step(BPF_JMP | BPF_JEQ, AUDIT_ARCH, 0, 9),
        step(LOAD, 0, 0, 0), // the call's number
        step(BPF_JMP | BPF_JGE, X32_CALLS, 7, 0),
        // A ring can make sockets without calling `socket`.
        step(BPF_JMP | BPF_JEQ, libc::SYS_io_uring_setup as u32, 6, 0),
        step(BPF_JMP | BPF_JEQ, libc::SYS_socket as u32, 0, 4),
        step(LOAD, 16, 0, 0), // the address family
        step(BPF_JMP | BPF_JEQ, libc::AF_UNIX as u32, 2, 0),
        step(BPF_JMP | BPF_JEQ, libc::AF_NETLINK as u32, 1, 0),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EACCES as u32, 0, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0, 0),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32, 0, 0),
    ];

    pub fn is_available() -> bool {
        // SAFETY: a null program installs nothing; EFAULT shows that filters exist.
        let result = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, 0) };
        result == -1 && std::io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT)
    }

    /// Safe between `vfork` and `exec`: it allocates nothing.
    pub fn forbid_network() -> std::io::Result<()> {
        use crate::sys::check;
        let program =
            libc::sock_fprog { len: PROGRAM.len() as u16, filter: PROGRAM.as_ptr().cast_mut() };
        // SAFETY: the kernel only reads the program, which outlives the call.
        unsafe {
            check(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1_u64, 0_u64, 0_u64, 0_u64))?;
            check(libc::prctl(
                libc::PR_SET_SECCOMP,
                libc::SECCOMP_MODE_FILTER,
                &raw const program,
            ))?;
        }
        Ok(())
    }
}

#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
mod filter {
    pub fn is_available() -> bool {
        false
    }

    pub fn forbid_network() -> std::io::Result<()> {
        Err(std::io::Error::from_raw_os_error(libc::ENOSYS))
    }
}

#[cfg_attr(not(feature = "client"), allow(unused_imports))]
pub use filter::{forbid_network, is_available};
