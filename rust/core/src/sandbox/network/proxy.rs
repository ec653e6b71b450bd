//! The runner's side of a sandbox's proxy.
//!
//! The runner only listens. It starts `runward-proxy` when the first connection arrives, so a run
//! that reaches for no host pays for one socket.

use std::cell::RefCell;
use std::io::{self, BufRead, BufReader};
use std::net::{Ipv4Addr, Shutdown, TcpListener};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::{Charter, Reach, Upstream};
use crate::protocol::VERSION;
use crate::sandbox::denials::Denials;
use crate::sandbox::places;
use crate::status::DenialKind;
use crate::store::troubles;
use crate::sys::channel::Channel;
use crate::sys::poll::{self, Poll};
use crate::sys::{daemon, sibling};

const EXECUTABLE: &str = "runward-proxy";
/// A proxy that keeps dying is given up, or the waiting connection would start it for ever.
const MAX_STARTS: u32 = 5;
/// How long the runner waits for a proxy to exit.
const PATIENCE: Duration = Duration::from_millis(500);
/// These go straight to the broker, which judges them by who listens there.
const LOCAL_HOSTS: &str = "localhost,.localhost,127.0.0.1,::1,0.0.0.0";

pub struct Proxy {
    charter: Charter,
    port: u16,
    /// The inode by which the broker knows the listener.
    pub inode: u32,
    state: RefCell<State>,
}

struct State {
    /// None once the proxy has been given up.
    listener: Option<TcpListener>,
    /// Present while a proxy is running.
    link: Option<BufReader<UnixStream>>,
    /// The part of a line that has come so far.
    line: Vec<u8>,
    starts: u32,
}

impl Proxy {
    /// None with `no_network`. The open network needs none either, unless the caller has a proxy.
    pub fn new(reach: &Reach, environment: &[u8]) -> Result<Option<Self>, String> {
        let (allowed, upstream) = (&reach.hosts, upstream_in(environment));
        let is_direct = [&upstream.http, &upstream.https, &upstream.all] == [""; 3];
        if reach.is_closed || allowed.is_open() && is_direct {
            return Ok(None);
        }
        if !allowed.is_empty() && !executable().is_ok_and(|path| path.exists()) {
            return Err(format!(
                "allow_hosts needs {EXECUTABLE}, which has been removed from the package; \
                 install runward again, and restart this program"
            ));
        }

        let listen = || -> io::Result<Self> {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
            // An installer opens many connections at once, before the proxy has started.
            rustix::net::listen(&listener, libc::SOMAXCONN)?;
            let port = listener.local_addr()?.port();
            let inode = rustix::fs::fstat(&listener)?.st_ino as u32;
            let charter =
                Charter { version: VERSION.to_owned(), allowed: allowed.clone(), upstream };
            let state = State { listener: Some(listener), link: None, line: Vec::new(), starts: 0 };
            Ok(Self { charter, port, inode, state: RefCell::new(state) })
        };
        match listen() {
            Ok(proxy) => Ok(Some(proxy)),
            // A machine with no loopback can still run what needs no host.
            Err(_) if allowed.is_empty() => Ok(None),
            Err(cause) => Err(format!("its proxy cannot listen on loopback: {cause}")),
        }
    }

    /// The entries that lead a program's requests here. Each ends in NUL.
    pub fn variables(&self) -> Vec<u8> {
        let url = format!("http://127.0.0.1:{}", self.port);
        let to_proxy = ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"];
        let mut entries = to_proxy.map(|name| format!("{name}={url}")).to_vec();
        entries.extend(["no_proxy", "NO_PROXY"].map(|name| format!("{name}={LOCAL_HOSTS}")));
        if !self.charter.allowed.is_empty() {
            // Java and some versions of Node print a notice of these, so a run with no host is
            // spared them.
            entries.push("NODE_USE_ENV_PROXY=1".to_owned());
            entries.push(format!("JAVA_TOOL_OPTIONS={}", self.options_for_java()));
        }
        entries.iter().flat_map(|entry| entry.bytes().chain([0])).collect()
    }

    /// Java follows no variable for a proxy, and Maven follows Java's settings only if it is told to.
    fn options_for_java(&self) -> String {
        let [plain, secure] = ["http", "https"].map(|scheme| {
            format!("-D{scheme}.proxyHost=127.0.0.1 -D{scheme}.proxyPort={}", self.port)
        });
        format!("{plain} {secure} -Daether.connector.http.useSystemProperties=true")
    }

    /// The label is ready when [`Proxy::attend`] has something to do.
    pub fn watch<Label: Copy>(&self, poll: &mut Poll<Label>, label: Label) {
        match &*self.state.borrow() {
            State { link: Some(link), .. } => poll.readable(label, link.get_ref()),
            State { listener: Some(listener), .. } => poll.readable(label, listener),
            _ => {}
        }
    }

    /// Notes the hosts that were refused, and starts a proxy if a connection waits for one.
    pub fn attend(&self, denials: &Denials, whole_tree: bool) {
        self.collect(denials);
        let state = &mut *self.state.borrow_mut();
        let is_wanted =
            |listener: &&TcpListener| state.link.is_none() && poll::is_readable(listener);
        let Some(listener) = state.listener.as_ref().filter(is_wanted) else { return };
        if state.starts == MAX_STARTS {
            troubles::note(format_args!("{EXECUTABLE} has ended {MAX_STARTS} times"));
            state.listener = None;
            return;
        }

        state.starts += 1;
        match start(listener.as_fd(), &self.charter, whole_tree) {
            Ok(link) => state.link = Some(BufReader::new(link)),
            Err(cause) => troubles::note(format_args!("cannot start {EXECUTABLE}: {cause}")),
        }
    }

    /// The proxy reports a host before it refuses it. So once a tree is empty, this finds them all.
    pub fn collect(&self, denials: &Denials) {
        const MAX_LINES_AT_ONCE: usize = 4096;
        let state = &mut *self.state.borrow_mut();
        for _ in 0..MAX_LINES_AT_ONCE {
            let Some(link) = &mut state.link else { return };
            match link.read_until(b'\n', &mut state.line) {
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return,
                Ok(_) if state.line.pop() == Some(b'\n') => {
                    denials.note(DenialKind::Host, &String::from_utf8_lossy(&state.line));
                }
                _ => state.link = None,
            }
            state.line.clear();
        }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        let Some(mut link) = self.state.get_mut().link.take() else { return };
        let _ = link.get_ref().shutdown(Shutdown::Write);
        let until = Instant::now() + PATIENCE;
        let is_running = |cause: io::Error| cause.kind() == io::ErrorKind::WouldBlock;
        while io::copy(&mut link, &mut io::sink()).is_err_and(is_running) && Instant::now() < until
        {
            let mut poll = Poll::new();
            poll.readable((), link.get_ref());
            poll.wait(Some(until)).for_each(drop);
        }
    }
}

fn executable() -> io::Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name(EXECUTABLE))
}

/// The proxy is no child of the runner, which would take it for a part of the run's tree.
fn start(listener: BorrowedFd, charter: &Charter, whole_tree: bool) -> io::Result<UnixStream> {
    let (channel, far_end) = Channel::pair()?;
    let mut command = daemon::command(&executable()?);
    let (stdin, stdout): (OwnedFd, OwnedFd) = (listener.try_clone_to_owned()?, far_end);
    sibling::spawn(&[stdin.as_fd(), stdout.as_fd()], whole_tree, || {
        if let (Ok(stdin), Ok(stdout)) = (stdin.try_clone(), stdout.try_clone()) {
            let cause = command.stdin(stdin).stdout(stdout).exec();
            troubles::note(format_args!("cannot execute {EXECUTABLE}: {cause}"));
        }
    })?;
    drop(stdout);

    channel.send(charter)?;
    let link = UnixStream::from(channel.as_fd().try_clone_to_owned()?);
    link.set_nonblocking(true)?;
    Ok(link)
}

fn upstream_in(environment: &[u8]) -> Upstream {
    let value_of = |names: [&str; 2]| {
        let mut values = names.into_iter().filter_map(|name| places::variable(environment, name));
        let value = values.find(|value| !value.is_empty()).unwrap_or_default();
        String::from_utf8_lossy(value).into_owned()
    };
    Upstream {
        http: value_of(["http_proxy", "HTTP_PROXY"]),
        https: value_of(["https_proxy", "HTTPS_PROXY"]),
        all: value_of(["all_proxy", "ALL_PROXY"]),
        except: value_of(["no_proxy", "NO_PROXY"]),
    }
}
