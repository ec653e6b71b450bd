//! `sandbox`, `no_network` and `allow_ports`: what a run's tree is kept from doing.
//!
//! The runner prepares all of it, and is itself never restricted. Whatever cannot be prepared, the
//! program does not start. `docs/security.md` says what holds on each kernel.
//!
//! `docs/design/confinement.md` explains the choices.

// Much of it serves the broker alone.
#![cfg_attr(not(target_os = "linux"), allow(dead_code))]

#[cfg_attr(
    not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))),
    path = "broker/absent.rs"
)]
mod broker;
mod caches;
pub(crate) mod denials;
pub(crate) mod git_config;
mod git_settings;
mod layout;
mod links;
pub mod network;
mod places;
mod repository;
mod rules;
mod toolchains;
pub mod variables;
mod zones;

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

#[cfg(feature = "client")]
pub(crate) use self::broker::obstacle;
pub(crate) use self::broker::{Broker, knows_unix_listeners};
pub use self::layout::Layout;
use self::layout::show;
use self::network::Reach;
use self::network::proxy::Proxy;
use self::rules::Premises;
pub(crate) use self::zones::is_protected;
pub use self::zones::survey::is_protected_anywhere;
use crate::os_text::OsText;
use crate::spec::{Port, RunSpec};
use crate::status::Enforced;
use crate::store::home::Home;
use crate::store::record::clip;
use crate::store::scratch::Scratch;
use crate::sys::landlock::{self, Abi, Grant, Rules};
use crate::sys::restrictions::Restrictions;
use crate::sys::seccomp::{self, Brokered, Filter, Forbidden};

/// In the caller's environment, it has a kernel pass for an older one.
const SWITCH: &str = "RUNWARD_FORCE_LANDLOCK";

/// What can be used here. Without the filter, Landlock alone would leave ways out.
pub(crate) fn usable_abi(environment: &[u8]) -> Abi {
    if !seccomp::is_available() {
        return Abi(0);
    }
    let forced = places::variable(environment, SWITCH).and_then(|it| str::from_utf8(it).ok());
    landlock::kernel_abi().min(Abi(forced.and_then(|it| it.parse().ok()).unwrap_or(u8::MAX)))
}

/// The real paths of the credential stores that are at `path` or hold it.
pub fn credential_stores_at(path: &Path, environment: &[u8]) -> Vec<PathBuf> {
    let places = places::Places::new(environment);
    let stores = places.credential_stores().map(|store| links::Resolved::new(&store).real);
    stores.filter(|store| path.starts_with(store)).collect()
}

/// All of a request that its confinement depends on.
#[derive(PartialEq)]
struct Terms {
    /// For a sandbox: its project or else `cwd`, then `writable`, `readable` and `hidden`.
    paths: Option<[Vec<OsText>; 4]>,
    lasting_owner: Option<Vec<u8>>,
    /// For a sandbox whose work has `scratch`.
    has_scratch: bool,
    no_network: bool,
    ports: Option<Vec<u16>>,
    reach: Reach,
}

impl Terms {
    fn of(spec: &RunSpec) -> Self {
        let no_network = spec.no_network == Some(true);
        let mut ports = spec.allow_ports.clone().filter(|_| no_network);
        if let (Some(ports), Some(Port::Number(own))) = (&mut ports, spec.port) {
            ports.push(own);
        }
        let paths = || {
            let base = spec.project_of_cwd().or(spec.cwd.as_ref()).map(|it| vec![it.clone()]);
            [&base, &spec.writable, &spec.readable, &spec.hidden]
                .map(|list| list.clone().unwrap_or_default())
        };
        Self {
            paths: spec.is_sandboxed().then(paths),
            lasting_owner: lasting_owner(spec),
            has_scratch: spec.is_sandboxed() && spec.scratch(),
            no_network,
            ports,
            reach: Reach::of(spec),
        }
    }
}

/// The project or the session whose temporary directory the run shares, if there is one.
fn lasting_owner(spec: &RunSpec) -> Option<Vec<u8>> {
    let project = spec.project_of_cwd().map(|project| project.0.clone());
    project.or_else(|| spec.session_id.clone().map(String::into_bytes)).filter(|_| !spec.scratch())
}

/// What a run's program, its probes and its stop command are all started under.
pub(crate) struct Confinement {
    /// No other confinement of this process has had it.
    pub number: u64,
    terms: Terms,
    pub restrictions: Restrictions,
    pub enforced: Vec<Enforced>,
    pub warnings: Vec<String>,
    files: Option<Files>,
}

/// What a broker is made for.
pub(crate) struct Setting<'a> {
    pub spec: &'a RunSpec,
    /// The caller's.
    pub environment: &'a [u8],
    pub home: &'a Home,
    pub abi: Abi,
    /// That of the listener of the run's proxy.
    pub proxy_inode: Option<u32>,
    pub layout: &'a Layout,
    pub scratch: &'a Scratch,
    /// None with `scratch`, where nothing outlasts the attempt.
    pub caches: Option<&'a Scratch>,
}

struct Files {
    /// First, so that it has ended before the temporary directory is removed.
    broker: Broker,
    proxy: Option<Proxy>,
    layout: Layout,
    premises: Premises,
    /// The temporary directory. With `scratch`, it is the parent of each attempt's directory.
    scratch: Scratch,
    /// Held for its lock.
    _caches: Option<Scratch>,
    /// `TMPDIR`, the mark of a sandbox, and those that lead tools to their caches. Each entry ends in NUL.
    variables: Vec<u8>,
}

impl Confinement {
    /// The error is a sentence for the run's status. A `scratch` that is given must be unused.
    pub fn new(
        spec: &RunSpec,
        environment: &[u8],
        home: &Home,
        scratch: Option<Scratch>,
    ) -> Result<Self, String> {
        let terms = Terms::of(spec);
        let (is_sandboxed, ports) = (terms.paths.is_some(), terms.ports.as_deref());
        let uses_landlock = is_sandboxed || ports.is_some();
        let abi = if uses_landlock { usable_abi(environment) } else { Abi(0) };
        if is_sandboxed && abi < Abi::FILES {
            return Err("this kernel has no Landlock".to_owned());
        }
        if ports.is_some() && !is_sandboxed && abi < Abi::TCP {
            return Err("this kernel cannot enforce allow_ports".to_owned());
        }

        let is_open = is_sandboxed && terms.reach.hosts.is_open();
        let (mut ruleset, mut files) = (None, None);
        if uses_landlock {
            // In a sandbox the broker judges ports too, so an older Landlock need not.
            let ports = ports.filter(|_| abi >= Abi::TCP);
            let mut rules = Rules::new(abi, is_sandboxed, ports).map_err(|it| it.to_string())?;
            if is_sandboxed {
                files = Some(Files::new(&mut rules, abi, spec, environment, home, scratch)?);
            }
            ruleset = Some(rules.finish().map_err(|cause| cause.to_string())?);
        }
        let filter = Filter::new(Forbidden {
            network: terms.no_network,
            spares_tcp: ports.is_some(),
            meddling: is_sandboxed,
            brokered: is_sandboxed.then_some(Brokered {
                is_interruptible: abi < Abi::MOVES,
                allows_udp: is_open,
                judges_signals: abi < Abi::SIGNALS,
                // A scratch directory has no name to protect, and Landlock 1 allows no move.
                judges_entries: !spec.scratch()
                    || spec.writable.as_ref().is_some_and(|paths| !paths.is_empty())
                    || abi < Abi::MOVES,
            }),
        });

        let enforced = [
            (Enforced::Files, is_sandboxed),
            (Enforced::ProtectedFiles, is_sandboxed),
            (Enforced::Signals, is_sandboxed),
            (Enforced::UnixSockets, is_sandboxed),
            (Enforced::Tcp, uses_landlock && !is_open),
            (Enforced::Hosts, is_sandboxed && !is_open),
        ];
        let mut warnings = Vec::new();
        if let Some(files) = &files {
            if terms.no_network && spec.allow_hosts.as_ref().is_some_and(|it| !it.is_empty()) {
                warnings
                    .push("No host can be reached: no_network outranks allow_hosts.".to_owned());
            }
            warnings.extend(files.layout.warnings.first().cloned());
        }

        static MADE: AtomicU64 = AtomicU64::new(0);
        Ok(Self {
            number: MADE.fetch_add(1, Ordering::Relaxed),
            restrictions: Restrictions {
                ruleset,
                filter: Some(filter),
                drops_capabilities: is_sandboxed,
            },
            enforced: enforced.into_iter().filter(|(_, holds)| *holds).map(|(it, _)| it).collect(),
            terms,
            warnings,
            files,
        })
    }

    /// Whether it is what `new` would give, for another task of the same batch.
    pub fn fits(&self, spec: &RunSpec) -> bool {
        self.terms == Terms::of(spec)
            && self.files.as_ref().is_none_or(|files| files.premises.still_hold())
    }

    /// Whether the last tree has left nothing in it that the next one must not find.
    pub fn is_unused(&self) -> bool {
        self.files.as_ref().is_none_or(|files| {
            (files.scratch.is_lasting() || files.scratch.is_unused()) && files.broker.is_unused()
        })
    }

    pub fn proxy(&self) -> Option<&Proxy> {
        self.files.as_ref()?.proxy.as_ref()
    }

    pub fn broker(&self) -> Option<&Broker> {
        self.files.as_ref().map(|files| &files.broker)
    }

    /// Those that a copy of the runner needs, to start a program under this confinement.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let ruleset = self.restrictions.ruleset.iter().map(AsFd::as_fd);
        ruleset.chain(self.broker().into_iter().flat_map(Broker::descriptors))
    }

    pub fn into_scratch(self) -> Option<Scratch> {
        self.files.map(|files| files.scratch).filter(|scratch| !scratch.is_lasting())
    }

    /// Where a sandbox lets the directories of work with `scratch` be.
    pub fn scratch_parent(&self) -> Option<&Scratch> {
        self.files.as_ref().filter(|_| self.terms.has_scratch).map(|files| &files.scratch)
    }

    /// Has the next program keep its temporary files and caches in its scratch directory.
    pub fn lead_tools_to(&mut self, name: &str) {
        if let Some(files) = &mut self.files {
            let directory = files.scratch.path().join(name);
            let caches = directory.join(".cache");
            files.variables =
                own_variables(&files.layout, &directory, &caches, files.proxy.as_ref());
        }
    }

    /// The variables that a sandbox sets, as entries that each end in NUL.
    pub fn variables(&self) -> &[u8] {
        self.files.as_ref().map_or(&[], |files| &files.variables)
    }

    /// For a sandboxed run that failed with what looks like a refusal.
    pub fn guess_at_refusal(&self) -> Option<String> {
        let Files { layout, .. } = self.files.as_ref()?;
        let paths: Vec<_> = layout.named.iter().map(|path| show(path)).collect();
        let paths = clip(&paths.join(", "));
        let writable = match (self.terms.has_scratch, paths.is_empty()) {
            (true, true) => "its scratch directory".to_owned(),
            (true, false) => format!("its scratch directory and {paths}"),
            (false, _) => format!("{paths}, $TMPDIR and its caches"),
        };
        let network = if self.terms.no_network { ", or a port to allow_ports" } else { "" };
        Some(format!(
            "A guess: the sandbox refused something. The run can write only in {writable}. In a \
             home directory it can read only its project and toolchains. Add a path to readable \
             or writable{network}."
        ))
    }
}

fn own_variables(
    layout: &Layout,
    temporary: &Path,
    caches: &Path,
    proxy: Option<&Proxy>,
) -> Vec<u8> {
    let mut variables = layout.routes.variables(caches);
    variables.extend([b"TMPDIR=", temporary.as_os_str().as_bytes(), b"\0"].concat());
    variables.extend(format!("{}=1\0", variables::MARK).bytes());
    variables.extend(proxy.into_iter().flat_map(Proxy::variables));
    variables
}

impl Files {
    fn new(
        rules: &mut Rules,
        abi: Abi,
        spec: &RunSpec,
        environment: &[u8],
        home: &Home,
        scratch: Option<Scratch>,
    ) -> Result<Self, String> {
        let layout = Layout::of(spec, environment, home.root()).map_err(|error| error.message)?;
        let premises = rules::add(rules, &layout)?;

        let scratch = match lasting_owner(spec) {
            Some(owner) => Scratch::lasting(home, &owner),
            None => scratch.map_or_else(|| Scratch::create(home), Ok),
        };
        let scratch = scratch.map_err(|error| error.message)?;
        let caches = (!spec.scratch()).then(|| Scratch::for_caches(home, &layout.project));
        let caches = caches.transpose().map_err(|error| error.message)?;
        for own in [&scratch].into_iter().chain(&caches) {
            rules.allow(own.as_fd(), true, Grant::Write).map_err(|cause| cause.to_string())?;
        }
        for (place, target) in &layout.routes.links {
            // It is there from an earlier run, unless that run has put something else in its place.
            let _ = caches.as_ref().map(|caches| caches.add_link(place, target));
        }

        let proxy = Proxy::new(&Reach::of(spec), environment)?;
        let of_caches = caches.as_ref().unwrap_or(&scratch).path();
        let variables = own_variables(&layout, scratch.path(), of_caches, proxy.as_ref());
        let proxy_inode = proxy.as_ref().map(|proxy| proxy.inode);

        let setting = Setting {
            proxy_inode,
            spec,
            environment,
            home,
            abi,
            layout: &layout,
            scratch: &scratch,
            caches: caches.as_ref(),
        };
        let broker = Broker::new(&setting, rules)?;
        Ok(Self { broker, proxy, layout, premises, scratch, _caches: caches, variables })
    }
}
