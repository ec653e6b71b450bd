//! A filter on system calls: for `no_network`, and for what Landlock leaves open in a sandbox.
//!
//! Unlike a network namespace, it needs no privilege, and root cannot step out of it.

#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
mod bpf;

#[derive(Clone, Copy)]
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub struct Forbidden {
    /// Every socket but Unix and netlink ones.
    pub network: bool,
    /// With `network`: but for plain TCP, whose ports Landlock then judges.
    pub spares_tcp: bool,
    /// The kernel's keyrings, another process's limits, typing into a terminal, and the other
    /// things that Landlock does not see.
    pub meddling: bool,
    /// Present if a broker answers some of the calls.
    pub brokered: Option<Brokered>,
}

#[derive(Clone, Copy)]
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub struct Brokered {
    /// Lets a signal interrupt a call that the broker has taken up, as before Linux 5.19.
    pub is_interruptible: bool,
    /// For the open network.
    pub allows_udp: bool,
    /// The broker judges every way to send a signal, since Landlock does not.
    pub judges_signals: bool,
    /// If not, Landlock alone judges the opening, making, moving and removing of files.
    pub judges_entries: bool,
}

#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
mod filter {
    use libc::{c_int, c_long, c_ulong};

    use super::bpf::Test::{self, Below, Is, IsNot, Masked, NotBelow, OneOf};
    use super::bpf::{ABSENT, ALLOW, Rules, Step};
    use super::{Brokered, Forbidden};
    use crate::sys::{check, processes, sockets};

    const SOCKET_TYPE_BITS: c_int = 0xf;
    /// Each call that opens a file, with the position of its flags.
    const OPENS: &[(c_long, u32)] = &[
        (libc::SYS_openat, 2),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_open, 1),
    ];

    pub const SYS_FCHMODAT2: c_long = 452;
    /// The other calls that make, move or remove a file. The broker must know each.
    const ENTRY_CALLS: &[c_long] = &[
        libc::SYS_unlinkat,
        libc::SYS_mkdirat,
        libc::SYS_renameat,
        libc::SYS_renameat2,
        libc::SYS_linkat,
        libc::SYS_symlinkat,
        libc::SYS_mknodat,
    ];
    /// The calls that change a file in a way that Landlock does not judge on every kernel.
    const METADATA_CALLS: &[c_long] = &[
        libc::SYS_truncate,
        libc::SYS_utimensat,
        libc::SYS_fchmod,
        libc::SYS_fchmodat,
        SYS_FCHMODAT2,
        libc::SYS_fchown,
        libc::SYS_fchownat,
        libc::SYS_setxattr,
        libc::SYS_lsetxattr,
        libc::SYS_fsetxattr,
        libc::SYS_removexattr,
        libc::SYS_lremovexattr,
        libc::SYS_fremovexattr,
    ];
    #[cfg(target_arch = "x86_64")]
    const OLD_ENTRY_CALLS: &[c_long] = &[
        libc::SYS_creat,
        libc::SYS_unlink,
        libc::SYS_mkdir,
        libc::SYS_rmdir,
        libc::SYS_rename,
        libc::SYS_link,
        libc::SYS_symlink,
        libc::SYS_mknod,
    ];
    #[cfg(target_arch = "x86_64")]
    const OLD_METADATA_CALLS: &[c_long] = &[
        libc::SYS_chmod,
        libc::SYS_chown,
        libc::SYS_lchown,
        libc::SYS_utime,
        libc::SYS_utimes,
        libc::SYS_futimesat,
    ];
    #[cfg(not(target_arch = "x86_64"))]
    const OLD_ENTRY_CALLS: &[c_long] = &[];
    #[cfg(not(target_arch = "x86_64"))]
    const OLD_METADATA_CALLS: &[c_long] = &[];
    /// The flags of `shm_open` for reading, and of `mkdir -p` as it enters a new directory. Each
    /// would refuse the link that stands for a run's own entry in `/dev/shm`.
    const READS_THAT_REFUSE_LINKS: [c_int; 2] = [
        libc::O_NOFOLLOW | libc::O_CLOEXEC,
        libc::O_NOFOLLOW | libc::O_DIRECTORY | libc::O_NOCTTY | libc::O_NONBLOCK,
    ];
    /// `setxattrat`. A call from here on may change files in a way that nobody judges.
    const FIRST_UNKNOWN_CALL: u32 = 463;
    /// The `ioctl`s that change a file through a descriptor that is open for reading alone, each by
    /// its type and number.
    const CHANGING_REQUESTS: &[c_int] = &[
        0x6602, 0x5820, 0x7211, // Flags, as `chattr` and `fatattr` set them.
        0x7602, 0x6604, // The generation number.
        0x6613, 0x6617, 0x6618, 0x6685, // Encryption, its keys, and fs-verity.
        0x6609, // How ext4 maps a file's blocks.
        0x9401, 0x940e, 0x940f, 0x9417, 0x9418, 0x941a, 0x9425, 0x943f, // Btrfs's subvolumes.
    ];

    /// At each level, the socket options that join a multicast or anycast group.
    const JOINING_OPTIONS: [(c_int, &[c_int]); 2] = [
        (
            libc::IPPROTO_IP,
            &[
                libc::IP_ADD_MEMBERSHIP,
                libc::IP_ADD_SOURCE_MEMBERSHIP,
                libc::MCAST_JOIN_GROUP,
                libc::MCAST_JOIN_SOURCE_GROUP,
            ],
        ),
        (
            libc::IPPROTO_IPV6,
            &[
                libc::IPV6_ADD_MEMBERSHIP,
                libc::IPV6_JOIN_ANYCAST,
                libc::MCAST_JOIN_GROUP,
                libc::MCAST_JOIN_SOURCE_GROUP,
            ],
        ),
    ];

    pub fn opens(call: c_long) -> bool {
        OPENS.iter().any(|&(known, _)| known == call)
    }

    /// The calls that send a signal to a pid.
    pub const SIGNAL_CALLS: [c_long; 5] = [
        libc::SYS_kill,
        libc::SYS_tkill,
        libc::SYS_tgkill,
        libc::SYS_rt_sigqueueinfo,
        libc::SYS_rt_tgsigqueueinfo,
    ];

    /// The calls that change how a process is scheduled. They could starve the runner.
    pub const SCHEDULING_CALLS: [c_long; 6] = [
        libc::SYS_setpriority,
        libc::SYS_ioprio_set,
        libc::SYS_sched_setaffinity,
        libc::SYS_sched_setattr,
        libc::SYS_sched_setparam,
        libc::SYS_sched_setscheduler,
    ];
    const SYSTEM_V_CALLS: [c_long; 11] = [
        libc::SYS_shmget,
        libc::SYS_shmat,
        libc::SYS_shmctl,
        libc::SYS_semget,
        libc::SYS_semop,
        libc::SYS_semtimedop,
        libc::SYS_semctl,
        libc::SYS_msgget,
        libc::SYS_msgsnd,
        libc::SYS_msgrcv,
        libc::SYS_msgctl,
    ];
    const UNSEEN_BY_LANDLOCK: [c_long; 7] = [
        libc::SYS_add_key,
        libc::SYS_request_key,
        libc::SYS_keyctl,
        // Landlock keeps a queue from being opened, but not from being made or removed.
        libc::SYS_mq_open,
        libc::SYS_mq_unlink,
        // In a user namespace, an overlay that is never mounted still writes in its directories.
        libc::SYS_fsopen,
        libc::SYS_fspick,
    ];

    const NOTIFY: u32 = libc::SECCOMP_RET_USER_NOTIF;
    const REFUSE: u32 = libc::SECCOMP_RET_ERRNO | libc::EACCES as u32;

    /// For the second argument of `socket`.
    fn of_type(value: c_int) -> Test<'static> {
        Masked { position: 1, mask: SOCKET_TYPE_BITS, value }
    }

    pub struct Filter {
        steps: Vec<Step>,
        /// For the call that installs it.
        flags: c_ulong,
    }

    /// The first rule that matches a call decides it.
    #[derive(Default)]
    struct Draft(Rules);

    impl Draft {
        fn of(forbidden: Forbidden) -> Self {
            let mut filter = Self::default();
            if forbidden.network || forbidden.brokered.is_some() {
                // A ring makes sockets and opens files without the calls that are judged here.
                filter.rule(libc::SYS_io_uring_setup, &[], ABSENT);
            }
            if let Some(brokered) = forbidden.brokered {
                if !forbidden.network && !brokered.allows_udp {
                    filter.have_broker_make_udp_sockets();
                }
                filter.send_sockets_to_broker(!forbidden.network || forbidden.spares_tcp, brokered);
                filter.send_signals_to_broker(brokered);
                filter.if_any_call(&[&SCHEDULING_CALLS[..], &SYSTEM_V_CALLS].concat(), NOTIFY);
                filter.forbid_another_listener();
            } else if forbidden.network {
                filter.forbid_network(forbidden.spares_tcp);
            }
            if forbidden.meddling {
                filter.forbid_meddling();
                filter.forbid_truncation();
            }
            if let Some(brokered) = forbidden.brokered {
                filter.send_writes_to_broker(brokered.judges_entries);
            }
            filter
        }

        fn forbid_network(&mut self, spares_tcp: bool) {
            if spares_tcp {
                self.spare_tcp(ALLOW);
            }
            let is_remote = [IsNot(0, libc::AF_UNIX), IsNot(0, libc::AF_NETLINK)];
            self.rule(libc::SYS_socket, &is_remote, REFUSE);
        }

        /// Gives `verdict` to the making of a plain TCP socket, which `connect` alone can connect.
        fn spare_tcp(&mut self, verdict: u32) {
            for family in [libc::AF_INET, libc::AF_INET6] {
                for protocol in [0, libc::IPPROTO_TCP] {
                    let tests = [Is(0, family), of_type(libc::SOCK_STREAM), Is(2, protocol)];
                    self.rule(libc::SYS_socket, &tests, verdict);
                }
            }

            // Fast Open connects without `connect`.
            let sends = [(libc::SYS_sendto, 3), (libc::SYS_sendmsg, 2), (libc::SYS_sendmmsg, 3)];
            for (call, position) in sends {
                let flag = libc::MSG_FASTOPEN;
                self.rule(call, &[Masked { position, mask: flag, value: flag }], REFUSE);
            }
        }

        /// The broker cuts each one off before the tree gets it.
        fn have_broker_make_udp_sockets(&mut self) {
            let internet =
                OneOf { position: 0, mask: !0, values: &[libc::AF_INET, libc::AF_INET6] };
            let udp = OneOf { position: 2, mask: !0, values: &[0, libc::IPPROTO_UDP] };
            self.rule(libc::SYS_socket, &[internet, of_type(libc::SOCK_DGRAM), udp], NOTIFY);

            // The kernel itself would tell the local network of the group that was joined.
            for (level, values) in JOINING_OPTIONS {
                let joins = OneOf { position: 2, mask: !0, values };
                self.rule(libc::SYS_setsockopt, &[Is(1, level), joins], REFUSE);
            }

            // Only so that a refusal shows in the status. Fast Open is left to a later rule.
            let is_plain = Masked { position: 3, mask: libc::MSG_FASTOPEN, value: 0 };
            self.rule(libc::SYS_sendto, &[IsNot(5, 0), is_plain], NOTIFY);
        }

        /// A datagram socket names its peer anew in each send. So unless the network is open, the
        /// tree gets none that can send, and the broker has no send to make.
        fn send_sockets_to_broker(&mut self, allows_tcp: bool, brokered: Brokered) {
            let making = if sockets::can_copy_descriptors() { ALLOW } else { NOTIFY };
            for kind in [libc::SOCK_STREAM, libc::SOCK_SEQPACKET] {
                let tests = [Is(0, libc::AF_UNIX), of_type(kind)];
                self.rule(libc::SYS_socket, &tests, making);
                self.rule(libc::SYS_socketpair, &tests, ALLOW);
            }
            // In that one protocol, any process can send to any other.
            let to_kernel = [Is(0, libc::AF_NETLINK), IsNot(2, libc::NETLINK_USERSOCK)];
            self.rule(libc::SYS_socket, &to_kernel, making);
            if allows_tcp {
                self.spare_tcp(making);
            }
            for family in
                [libc::AF_INET, libc::AF_INET6].into_iter().filter(|_| brokered.allows_udp)
            {
                self.rule(libc::SYS_socket, &[Is(0, family), of_type(libc::SOCK_DGRAM)], making);
            }
            self.rule(libc::SYS_socket, &[], REFUSE);
            self.rule(libc::SYS_socketpair, &[], REFUSE);

            // A source route sends packets to another host than the one that was judged. Fast Open
            // puts the connection off until the first send, when another server may have the port.
            for (level, option) in [
                (libc::IPPROTO_TCP, libc::TCP_FASTOPEN_CONNECT),
                (libc::IPPROTO_IP, libc::IP_OPTIONS),
                (libc::IPPROTO_IPV6, libc::IPV6_RTHDR),
                (libc::IPPROTO_IPV6, libc::IPV6_2292PKTOPTIONS),
            ] {
                self.rule(libc::SYS_setsockopt, &[Is(1, level), Is(2, option)], REFUSE);
            }
            for call in [libc::SYS_bind, libc::SYS_listen, libc::SYS_connect] {
                self.rule(call, &[], NOTIFY);
            }
        }

        fn send_signals_to_broker(&mut self, brokered: Brokered) {
            const F_SETOWN_EX: c_int = 15;
            const FIOSETOWN: c_int = 0x8901;
            const SIOCSPGRP: c_int = 0x8902;
            if !brokered.judges_signals {
                // While a `kill` waits for the broker, the SIGCHLD of the last one can interrupt it.
                for pids in processes::next_pids() {
                    let (first, end) = (pids.start, pids.end);
                    self.rule(libc::SYS_kill, &[NotBelow(0, first), Below(0, end)], ALLOW);
                    self.rule(libc::SYS_kill, &[NotBelow(0, 1 - end), Below(0, 1 - first)], ALLOW);
                }
                // Only so that a refusal shows in the status, which signal 0 does not.
                return self.rule(libc::SYS_kill, &[IsNot(0, 0), IsNot(1, 0)], NOTIFY);
            }

            for call in SIGNAL_CALLS {
                self.rule(call, &[], NOTIFY);
            }
            self.rule(libc::SYS_fcntl, &[Is(1, libc::F_SETOWN)], NOTIFY);
            // These name their target by a descriptor or behind a pointer, which can be swapped.
            self.rule(libc::SYS_pidfd_send_signal, &[], ABSENT);
            self.rule(libc::SYS_fcntl, &[Is(1, F_SETOWN_EX)], REFUSE);
            self.rule(libc::SYS_ioctl, &[Is(1, FIOSETOWN)], REFUSE);
            self.rule(libc::SYS_ioctl, &[Is(1, SIOCSPGRP)], REFUSE);
        }

        /// The kernel refuses a second listener only while the first is open. A process that has
        /// outlived its broker could otherwise take the broker's place, and let its own calls through.
        fn forbid_another_listener(&mut self) {
            let flag = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER as c_int;
            let tests = [Masked { position: 1, mask: flag, value: flag }];
            self.rule(libc::SYS_seccomp, &tests, libc::SECCOMP_RET_ERRNO | libc::EBUSY as u32);
        }

        fn forbid_meddling(&mut self) {
            self.if_any_call(&UNSEEN_BY_LANDLOCK, ABSENT);
            // Landlock lets any file be opened for neither reading nor writing, and that is enough
            // for an `ioctl` on another's terminal.
            for &(call, position) in OPENS {
                let neither = libc::O_WRONLY | libc::O_RDWR;
                self.rule(call, &[Masked { position, mask: neither, value: neither }], REFUSE);
            }
            // A low limit on CPU time is as good as a signal.
            self.rule(libc::SYS_prlimit64, &[IsNot(0, 0)], REFUSE);
            self.rule(libc::SYS_ioctl, &[Is(1, libc::TIOCSTI as c_int)], REFUSE);
        }

        /// Landlock judges only the right to write, and this would empty a file without it.
        fn forbid_truncation(&mut self) {
            let mask = libc::O_TRUNC | libc::O_WRONLY | libc::O_RDWR;
            for &(call, position) in OPENS {
                self.rule(call, &[Masked { position, mask, value: libc::O_TRUNC }], REFUSE);
            }
        }

        fn send_writes_to_broker(&mut self, judges_entries: bool) {
            let mut calls = [METADATA_CALLS, OLD_METADATA_CALLS].concat();
            if judges_entries {
                self.spare_reading_opens();
                calls.extend(
                    OPENS.iter().map(|(call, _)| call).chain(ENTRY_CALLS).chain(OLD_ENTRY_CALLS),
                );
            } else {
                self.send_terminal_opens_to_broker();
            }
            self.if_any_call(&calls, NOTIFY);

            // Its flags are behind a pointer, so every read would have to go to the broker.
            self.rule(libc::SYS_openat2, &[], ABSENT);
            self.0.end_at(FIRST_UNKNOWN_CALL);

            let changes = OneOf { position: 1, mask: 0xffff, values: CHANGING_REQUESTS };
            self.rule(libc::SYS_ioctl, &[changes], REFUSE);
        }

        fn spare_reading_opens(&mut self) {
            let writing = libc::O_WRONLY | libc::O_RDWR | libc::O_CREAT | libc::O_TRUNC;
            for &(call, position) in OPENS {
                for flags in READS_THAT_REFUSE_LINKS {
                    self.rule(call, &[Is(position, flags)], NOTIFY);
                }
                self.rule(call, &[Masked { position, mask: writing, value: 0 }], ALLOW);
            }
        }

        /// Only the broker can open a terminal that the tree has made. `openpty` uses these flags.
        fn send_terminal_opens_to_broker(&mut self) {
            let flags = libc::O_RDWR | libc::O_NOCTTY;
            for &(call, position) in OPENS {
                self.rule(call, &[Masked { position, mask: flags, value: flags }], NOTIFY);
            }
        }

        fn if_any_call(&mut self, calls: &[c_long], verdict: u32) {
            calls.iter().for_each(|&call| self.rule(call, &[], verdict));
        }

        fn rule(&mut self, call: c_long, tests: &[Test], verdict: u32) {
            self.0.add(call, tests, verdict);
        }
    }

    impl Filter {
        pub fn new(forbidden: Forbidden) -> Self {
            let flags = forbidden.brokered.map_or(0, listening_flags);
            Self { steps: Draft::of(forbidden).0.compile(), flags }
        }

        pub fn is_brokered(&self) -> bool {
            self.flags != 0
        }

        /// Returns the listener's descriptor, if it is brokered.
        /// Safe between `vfork` and `exec`: it allocates nothing.
        pub fn install(&self) -> std::io::Result<c_int> {
            let (len, filter) = (self.steps.len() as u16, self.steps.as_ptr().cast_mut().cast());
            let program = libc::sock_fprog { len, filter };
            rustix::thread::set_no_new_privs(true)?;
            // SAFETY: the kernel only reads the program, which outlives the call.
            check(unsafe {
                if self.is_brokered() {
                    let mode = libc::SECCOMP_SET_MODE_FILTER;
                    libc::syscall(libc::SYS_seccomp, mode, self.flags, &raw const program) as c_int
                } else {
                    libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program)
                }
            })
        }
    }

    /// Asks for a listener, and keeps signals from interrupting its calls as far as the kernel can.
    fn listening_flags(brokered: Brokered) -> c_ulong {
        const RESTART_BEFORE_RECV: c_ulong = 1 << 6;
        let listens = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
        let is_known = |flag: &c_ulong| {
            let mode = libc::SECCOMP_SET_MODE_FILTER;
            // SAFETY: a null program installs nothing; EFAULT shows that the flags were accepted.
            unsafe { libc::syscall(libc::SYS_seccomp, mode, listens | flag, 0_usize) };
            std::io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT)
        };
        let shields = [libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV, RESTART_BEFORE_RECV];
        let wanted = shields.into_iter().filter(|_| !brokered.is_interruptible);
        wanted.filter(is_known).fold(listens, |all, flag| all | flag)
    }

    pub fn is_available() -> bool {
        // SAFETY: a null program installs nothing; EFAULT shows that filters exist.
        let result = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, 0) };
        result == -1 && std::io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT)
    }
}

#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
mod filter {
    pub struct Filter;

    impl Filter {
        pub fn new(_: super::Forbidden) -> Self {
            Self
        }

        pub fn is_brokered(&self) -> bool {
            false
        }

        pub fn install(&self) -> std::io::Result<i32> {
            Err(std::io::Error::from_raw_os_error(libc::ENOSYS))
        }
    }

    pub fn is_available() -> bool {
        false
    }
}

pub use filter::*;
