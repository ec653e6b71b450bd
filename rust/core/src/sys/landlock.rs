//! Landlock rulesets: built in the runner, and applied by its child to itself alone.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

/// A kernel's version of Landlock. 0 is none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Abi(pub u8);

impl Abi {
    pub const FILES: Self = Self(1);
    /// Before it, no file can be moved or linked to another directory.
    pub const MOVES: Self = Self(2);
    pub const TCP: Self = Self(4);
    pub const SIGNALS: Self = Self(6);
    /// Also the newest that we use, so that a later kernel refuses nothing that we have not tried.
    #[cfg(target_os = "linux")]
    pub const UNIX_SOCKETS: Self = Self(9);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grant {
    Read,
    Write,
    /// The tree may read, and its broker may write.
    Brokered,
    /// The broker may write, and the tree gains nothing.
    #[cfg_attr(not(target_os = "linux"), allow(dead_code))]
    BrokerOnly,
}

/// With the rights that it can grant on a single file, as the kernel's bits.
pub struct Ruleset(OwnedFd, #[cfg_attr(not(target_os = "linux"), allow(dead_code))] u64);

impl AsFd for Ruleset {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(target_os = "linux")]
mod linux {
    use std::os::fd::AsRawFd;

    use landlock::{
        ABI, Access, AccessFs, AccessNet, BitFlags, CompatLevel, Compatible, NetPort, PathBeneath,
        RulesetAttr, RulesetCreated, RulesetCreatedAttr, RulesetError, Scope,
    };
    use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
    use rustix::thread::{CapabilitySet, CapabilitySets};

    use super::*;
    use crate::sys::check;

    /// Names a file and gives no access to it. Opening a device or a FIFO so has no effect.
    pub const HANDLE: OFlags = OFlags::PATH;

    pub fn kernel_abi() -> Abi {
        const VERSION: u32 = 1;
        // SAFETY: with this flag the call takes no pointer and makes nothing.
        let version = unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0, 0, VERSION) };
        Abi(version.clamp(0, Abi::UNIX_SOCKETS.0.into()) as u8)
    }

    /// Fails with `ELOOP` if any part of the path is a link.
    pub fn open_exactly(path: &std::path::Path, flags: OFlags) -> io::Result<OwnedFd> {
        let flags = flags | OFlags::CLOEXEC;
        Ok(rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?)
    }

    /// For good: with no new privileges, not even root's next `exec` brings one back.
    /// Safe between `vfork` and `exec`: it allocates nothing.
    pub fn drop_capabilities() -> io::Result<()> {
        let none = CapabilitySet::empty();
        let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
        Ok(rustix::thread::set_capabilities(None, sets)?)
    }

    impl Ruleset {
        /// Safe between `vfork` and `exec`: it allocates nothing.
        pub fn restrict_self(&self) -> io::Result<()> {
            rustix::thread::set_no_new_privs(true)?;
            // SAFETY: it takes a descriptor and no pointer.
            let result =
                unsafe { libc::syscall(libc::SYS_landlock_restrict_self, self.0.as_raw_fd(), 0) };
            check(result as i32).map(drop)
        }

        /// Lets the programs that are started from here on open this very file.
        pub fn allow_file(&self, file: BorrowedFd) -> io::Result<()> {
            const PATH_BENEATH: u32 = 1;
            #[repr(C, packed)]
            struct Rule(u64, i32);
            let (rule, ruleset) = (Rule(self.1, file.as_raw_fd()), self.0.as_raw_fd());
            // SAFETY: the kernel only reads the rule, which has the layout that it expects.
            let result = unsafe {
                libc::syscall(
                    libc::SYS_landlock_add_rule,
                    ruleset,
                    PATH_BENEATH,
                    &raw const rule,
                    0,
                )
            };
            check(result as i32).map(drop)
        }
    }

    /// Binds the calling thread for good.
    pub fn make_sockets_only_beneath(directory: BorrowedFd) -> io::Result<()> {
        let create = || {
            let ruleset =
                landlock::Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
            let created = ruleset.handle_access(AccessFs::MakeSock)?.create()?;
            created.add_rule(PathBeneath::new(directory, AccessFs::MakeSock))
        };
        finish(create().map_err(io::Error::other)?, ABI::V1)?.restrict_self()
    }

    pub struct Rules {
        created: RulesetCreated,
        /// The broker's. The tree's domain is nested in it, so it allows all that the tree's does.
        /// Under Landlock 1 there is none, since any domain would keep it from moving files.
        outer: Option<RulesetCreated>,
        abi: ABI,
    }

    /// Listing is left open, or else the parents of a hidden path could not be listed. Executing a
    /// file needs the right to read it.
    fn handled(abi: ABI) -> BitFlags<AccessFs> {
        writing(abi) | AccessFs::ReadFile
    }

    fn handled_by_broker(abi: ABI) -> BitFlags<AccessFs> {
        writing(abi) & !AccessFs::ResolveUnix
    }

    /// The filter and the broker judge truncation. Landlock would look for that right at every
    /// `open`, in each directory up to the root, and so slow down reading.
    fn writing(abi: ABI) -> BitFlags<AccessFs> {
        AccessFs::from_write(abi) & !AccessFs::Truncate
    }

    fn finish(created: RulesetCreated, abi: ABI) -> io::Result<Ruleset> {
        let on_file = (handled(abi) & AccessFs::from_file(abi)).bits();
        let descriptor: Option<OwnedFd> = created.into();
        descriptor.map(|it| Ruleset(it, on_file)).ok_or_else(|| io::ErrorKind::Unsupported.into())
    }

    impl Rules {
        /// Anything asked for that the kernel lacks is an error.
        pub fn new(abi: Abi, files: bool, ports: Option<&[u16]>) -> io::Result<Self> {
            let (has_scopes, abi) = (abi >= Abi::SIGNALS, ABI::from(i32::from(abi.0)));
            let tcp = AccessNet::BindTcp | AccessNet::ConnectTcp;
            let create = || -> Result<RulesetCreated, RulesetError> {
                let strict = CompatLevel::HardRequirement;
                let mut ruleset = landlock::Ruleset::default().set_compatibility(strict);
                if files {
                    ruleset = ruleset.handle_access(handled(abi))?;
                }
                if files && has_scopes {
                    ruleset = ruleset.scope(Scope::from_all(abi))?;
                }
                if ports.is_some() {
                    ruleset = ruleset.handle_access(tcp)?;
                }

                let mut created = ruleset.create()?;
                for &port in ports.unwrap_or_default() {
                    created = created.add_rule(NetPort::new(port, tcp))?;
                }
                Ok(created)
            };
            let create_outer = || {
                let ruleset =
                    landlock::Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
                ruleset.handle_access(handled_by_broker(abi))?.create()
            };
            let outer = (files && abi != ABI::V1).then(create_outer).transpose();
            let (created, outer) =
                (create().map_err(io::Error::other)?, outer.map_err(io::Error::other)?);
            Ok(Self { created, outer, abi })
        }

        pub fn allow(&mut self, at: BorrowedFd, is_dir: bool, grant: Grant) -> io::Result<()> {
            let possible = match is_dir {
                true => handled(self.abi) & !(AccessFs::MakeBlock | AccessFs::MakeChar),
                false => handled(self.abi) & AccessFs::from_file(self.abi),
            };
            let (writing, nothing) = (possible & handled_by_broker(self.abi), BitFlags::EMPTY);
            let (for_tree, for_broker) = match grant {
                Grant::Read => (AccessFs::ReadFile.into(), nothing),
                Grant::Write => (possible, writing),
                Grant::Brokered => (possible & !writing, writing),
                Grant::BrokerOnly => (nothing, writing),
            };

            let both = [(Some(&mut self.created), for_tree), (self.outer.as_mut(), for_broker)];
            for (ruleset, access) in both {
                if let Some(ruleset) = ruleset.filter(|_| !access.is_empty()) {
                    ruleset.add_rule(PathBeneath::new(at, access)).map_err(io::Error::other)?;
                }
            }
            Ok(())
        }

        /// The broker's ruleset. Whatever is granted afterwards, the tree still cannot write.
        pub fn finish_for_broker(&mut self) -> io::Result<Option<Ruleset>> {
            self.outer.take().map(|outer| finish(outer, self.abi)).transpose()
        }

        pub fn finish(self) -> io::Result<Ruleset> {
            finish(self.created, self.abi)
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod elsewhere {
    use rustix::fs::OFlags;

    use super::*;

    pub const HANDLE: OFlags = OFlags::RDONLY;

    fn unsupported<T>() -> io::Result<T> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn kernel_abi() -> Abi {
        Abi(0)
    }

    pub fn open_exactly(_: &std::path::Path, _: OFlags) -> io::Result<OwnedFd> {
        unsupported()
    }

    pub fn drop_capabilities() -> io::Result<()> {
        unsupported()
    }

    impl Ruleset {
        pub fn restrict_self(&self) -> io::Result<()> {
            unsupported()
        }
    }

    pub enum Rules {}

    impl Rules {
        pub fn new(_: Abi, _: bool, _: Option<&[u16]>) -> io::Result<Self> {
            unsupported()
        }

        pub fn allow(&mut self, _: BorrowedFd, _: bool, _: Grant) -> io::Result<()> {
            match *self {}
        }

        pub fn finish(self) -> io::Result<Ruleset> {
            match self {}
        }
    }
}

#[cfg(not(target_os = "linux"))]
pub use elsewhere::*;
#[cfg(target_os = "linux")]
pub use linux::*;
