//! Which port belongs to whom: one small file, read and rewritten under its lock.

use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::home::{Home, open_creating};
use super::record::clip;
use super::run;
use crate::error::{Code, Context};
use crate::ids::{self, Place};
use crate::spec::{Port, fingerprint};
use crate::status::now_us;
use crate::sys::file::{self, Exclusive};
use crate::sys::{net, process_details};
use crate::{Error, Result};

/// Below the ports that kernels give to outgoing connections, and above most that people choose.
const AUTOMATIC: std::ops::Range<u16> = 20_000..32_000;
const REMEMBERED_US: u64 = 90 * 86_400 * 1_000_000;
/// A stack's start follows the setting aside of its ports, after the stops that it may need.
const PROMISED_US: u64 = 30 * 1_000_000;

#[derive(Serialize, Deserialize)]
struct Lease {
    port: u16,
    /// For an automatic port: the place and the name that get it again.
    name: Option<String>,
    /// The unfinished run that has it, whether or not that listens at the moment.
    run_id: Option<String>,
    at_us: u64,
    /// The port was set aside at `at_us`, and no run has taken it since.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_promised: bool,
}

fn parse(bytes: &[u8]) -> impl Iterator<Item = Lease> {
    bytes.split(|&byte| byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok())
}

/// The runs that the port was leased to, which may have finished. It does not wait for the lock.
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub fn runs_with(home: &Home, port: u16) -> Vec<String> {
    let bytes = std::fs::read(home.root().join("ports")).unwrap_or_default();
    let run_ids = parse(&bytes).filter(|lease| lease.port == port).filter_map(|lease| lease.run_id);
    run_ids.filter(|run_id| ids::is_id('r', run_id)).collect()
}

/// Keeps every other process from deciding about ports until it is dropped.
pub struct Ports {
    lock: Exclusive,
    path: PathBuf,
    leases: Vec<Lease>,
}

impl Ports {
    pub fn lock(home: &Home) -> Result<Self> {
        let path = home.root().join("ports");
        let opened = open_creating(file::private().create(true), &path)?;
        let lock = Exclusive::wait_for(opened).at("lock", &path)?;
        let bytes = std::fs::read(&path).at("read", &path)?;

        let mut leases: Vec<Lease> = parse(&bytes).collect();
        let is_unfinished = |id: &String| {
            ids::is_id('r', id)
                && matches!(run::read(home, id), Ok(Some(run)) if run.ended.is_none())
        };
        for lease in &mut leases {
            lease.run_id = lease.run_id.take().filter(is_unfinished);
        }
        leases.retain(|lease| {
            lease.run_id.is_some() || lease.name.is_some() && lease.at_us + REMEMBERED_US > now_us()
        });
        Ok(Self { lock, path, leases })
    }

    pub fn lease(
        &mut self,
        wanted: Port,
        place: &Place,
        name: Option<&str>,
        run_id: Option<&str>,
    ) -> Result<u16> {
        self.assign(wanted, None, place, name, run_id)
    }

    /// Chooses the automatic port of a name's next run, so that others can be told it beforehand.
    pub fn set_aside(&mut self, preferred: Option<u16>, place: &Place, name: &str) -> Result<u16> {
        self.assign(Port::AUTO, preferred, place, Some(name), None)
    }

    fn assign(
        &mut self,
        wanted: Port,
        preferred: Option<u16>,
        place: &Place,
        name: Option<&str>,
        run_id: Option<&str>,
    ) -> Result<u16> {
        let name = name.map(|name| fingerprint(&(&self.path.to_string_lossy(), place, name)));
        let earlier = self.leases.iter().find(|lease| {
            name.is_some() && lease.name == name
                || run_id.is_some() && lease.run_id.as_deref() == run_id
        });
        // A name has one unfinished run at most, so this is the run that is asked about.
        let in_use = earlier.filter(|lease| lease.run_id.is_some()).map(|lease| lease.port);
        let earlier = earlier.map(|lease| lease.port);

        let is_promised_to_another = |port: u16| {
            let mut others = self.leases.iter().filter(|it| it.port == port && it.name != name);
            others.any(|lease| lease.is_promised && lease.at_us + PROMISED_US > now_us())
        };
        let is_usable = |&port: &u16| !is_promised_to_another(port) && self.is_free(port);

        let port = match (wanted, in_use) {
            (Port::Auto(_), Some(port)) => return Ok(port),
            (Port::Number(port), _) if in_use == Some(port) => return Ok(port),
            (Port::Number(port), _) => self.check(port).map(|()| port)?,
            (Port::Auto(_), None) => match preferred.into_iter().chain(earlier).find(is_usable) {
                Some(port) => port,
                None => self.choose(name.as_deref().or(run_id).unwrap_or_default())?,
            },
        };

        let name = name.filter(|_| matches!(wanted, Port::Auto(_)) || earlier == Some(port));
        self.leases.retain(|lease| name.is_none() || lease.name != name);
        let (is_promised, run_id) = (run_id.is_none(), run_id.map(str::to_owned));
        self.leases.push(Lease { port, name, run_id, at_us: now_us(), is_promised });
        self.store().map(|()| port)
    }

    fn run_with(&self, port: u16) -> Option<&str> {
        let mut leases = self.leases.iter().filter(|lease| lease.port == port);
        leases.find_map(|lease| lease.run_id.as_deref())
    }

    fn is_free(&self, port: u16) -> bool {
        self.run_with(port).is_none() && !net::is_taken(port)
    }

    pub fn check(&self, port: u16) -> Result<()> {
        if self.is_free(port) {
            return Ok(());
        }
        let process = || {
            let pid = net::holder_of(port)?.pid;
            Some(format!("process {pid} ({})", clip(&process_details::name(pid))))
        };
        let holder = self.run_with(port).map(|run_id| format!("the run {run_id}")).or_else(process);
        let holder = holder.as_deref().unwrap_or("a process that this user cannot see");
        let hint = "Stop that first, choose another port, or use port=\"auto\".";
        Err(Error::new(Code::Conflict, format!("port {port} is held by {holder}"), hint))
    }

    /// The search begins at a place of the asker's own, so that state directories seldom collide.
    fn choose(&self, asker: &str) -> Result<u16> {
        let skipped = ids::checksum(asker.as_bytes()) as usize % AUTOMATIC.len();
        let mut ports = AUTOMATIC.cycle().skip(skipped).take(AUTOMATIC.len());
        ports
            .find(|&port| self.leases.iter().all(|lease| lease.port != port) && self.is_free(port))
            .ok_or_else(|| Error::new(Code::LimitExceeded, "no port is free", "Give a number."))
    }

    fn store(&self) -> Result<()> {
        let line = |lease| serde_json::to_string(lease).expect("leases serialize") + "\n";
        let text: String = self.leases.iter().map(line).collect();
        self.lock.0.write_all_at(text.as_bytes(), 0).at("write", &self.path)?;
        self.lock.0.set_len(text.len() as u64).at("write", &self.path)
    }
}
