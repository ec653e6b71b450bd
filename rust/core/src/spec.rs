//! What to run. Python has validated these values; the defaults are defined here.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

use crate::inherited::Inherited;
use crate::os_text::OsText;
use crate::store::plan::secrets::Concealed;
use crate::store::prune;

pub const MAX_TASKS: usize = 1_000_000;
/// In either direction.
pub const MAX_TERMINAL_CELLS: u16 = 1000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Lifetime {
    #[default]
    Detached,
    Owner,
    /// Of work that its caller sees to the end, if the caller named no lifetime. The work ends with
    /// its owner, and the leftovers that it has kept do not.
    Foreground,
}

/// None of these is the default, which keeps the leftovers under the run's own deadline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Leftovers {
    Kill,
    Wait,
    Keep,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StopOrder {
    Together,
    #[default]
    ParentsFirst,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stdin {
    #[default]
    Closed,
    Pipe,
    Pty,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Restart {
    #[default]
    Never,
    OnFailure,
    Always,
}

/// A number, or the word `auto`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Port {
    Number(u16),
    Auto(Auto),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Auto {
    Auto,
}

impl Port {
    pub const AUTO: Self = Self::Auto(Auto::Auto);
}

/// How stdout or stderr reaches a caller that stands where a parent would, and gave a descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Route {
    /// Through the runner, which stores it. The descriptor is a pipe made for this run.
    Recorded,
    /// The program has the descriptor itself, so a terminal or a file stays one.
    Direct,
}

/// What [`RunSpec::canonical`] keeps of one field.
macro_rules! canonical {
    (incidental $value:expr) => {
        None
    };
    ($value:expr, $default:expr) => {
        unless($value, $default)
    };
    ($value:expr) => {
        $value
    };
}

/// Defines each field once, as `name: Type` or `name: Type = default`.
///
/// A field with a default gets a method of the same name, which gives its value or else the
/// default. Python's help texts show that default too. `#[incidental]` marks a field that does not
/// count when two requests are compared.
macro_rules! run_spec {
    ($($(#[$mark:ident])? $field:ident: $type:ty $(= $default:expr)?,)*) => {
        /// A run's fields. Each is optional so that a task can inherit it from its batch.
        #[derive(Clone, Debug, Default, Serialize, Deserialize)]
        pub struct RunSpec {
            /// `NAME=value` entries. A later one wins.
            #[serde(default, skip_serializing_if = "Vec::is_empty")]
            pub env: Vec<OsText>,
            $(
                #[serde(default, skip_serializing_if = "Option::is_none")]
                pub $field: Option<$type>,
            )*
        }

        /// Reads a [`RunSpec`] from a request. A stored one may have fields that we do not know,
        /// but in a request such a field could be a limit that nothing would enforce.
        #[derive(Deserialize)]
        #[serde(remote = "RunSpec", deny_unknown_fields)]
        pub struct RequestedSpec {
            #[serde(default)]
            env: Vec<OsText>,
            $($field: Option<$type>,)*
        }

        impl RunSpec {
            pub(crate) fn over(mut self, defaults: &Self) -> Self {
                if let (Some(own), Some(shared)) = (&mut self.files, &defaults.files) {
                    for (name, content) in shared {
                        own.entry(name.clone()).or_insert_with(|| content.clone());
                    }
                }
                Self {
                    env: defaults.env.iter().cloned().chain(self.env).collect(),
                    $($field: self.$field.or_else(|| defaults.$field.clone()),)*
                }
            }

            $($(
                pub fn $field(&self) -> $type {
                    self.$field.clone().unwrap_or($default)
                }
            )?)*

            fn defaults() -> Self {
                Self { $($($field: Some($default),)?)* ..Self::default() }
            }

            fn without_defaults_and_incidentals(&self) -> Self {
                Self {
                    env: self.env.clone(),
                    $($field: canonical!($($mark)? self.$field.clone() $(, $default)?),)*
                }
            }
        }
    };
}

run_spec! {
    argv: Vec<OsText>,
    command: OsText,
    cwd: OsText,
    // The `cwd` as it was given, if that went through a link. A later attempt follows it again,
    // except under `pins_cwd`, which a policy sets on the directory that it has judged.
    #[incidental] cwd_link: OsText,
    #[incidental] pins_cwd: bool,
    clear_env: bool = false,
    // The caller has read the file. Its entries lie beneath `env`, and only its path is stored.
    env_file: OsText,
    env_from_file: Vec<OsText>,
    // The inherited variables that the file has expanded, as in "$A $B".
    #[incidental] env_file_inherits: String,
    // Of a single run: the file's path from its directory, and its size and time when it was read.
    #[incidental] env_file_stamp: (OsText, String),
    // In a stored plan, in place of `env`, `input` and `files`.
    secrets: Box<Concealed>,
    // Of a task: the fields, and as `env.NAME` the variables, that a flag gave and its line did not.
    from_flags: Vec<String>,
    // The caller has found the session: the name of its file, and the relative `cwd` or the empty
    // one that was given, if `cwd` was resolved from the session's directory.
    session: String,
    #[incidental] session_id: String,
    #[incidental] cwd_in_session: OsText,
    // A finished run's request, started anew. Its session has moved on, and is left as it is.
    #[incidental] is_repeat: bool,
    // What that run inherited, which this one must inherit too.
    #[incidental] same_inherited: Box<Inherited>,
    name: String,
    timeout_s: f64 = 0.0,
    kill_after_s: f64 = 4.0,
    idle_timeout_s: f64 = 0.0,
    lifetime: Lifetime = Lifetime::default(),
    owner_pid: i32,
    // Of a command of `runward-shell`: the name of the agent's host.
    shell_host: String,
    leftovers: Leftovers,
    leftovers_timeout_s: f64,
    linger_s: f64 = 10.0,
    stop_signal: String = "SIGTERM".to_owned(),
    stop_order: StopOrder = StopOrder::default(),
    merge_output: bool = false,
    stdin: Stdin = Stdin::default(),
    input: OsText,
    scratch: bool = false,
    // By their paths in the scratch directory. A task's lie over its batch's.
    files: BTreeMap<String, OsText>,
    rows: u16 = 24,
    cols: u16 = 80,
    max_output_bytes: u64 = 64 << 20,
    max_memory_mb: f64,
    max_cpu_s: f64,
    max_processes: u32,
    max_file_mb: f64,
    max_stack_mb: f64,
    no_network: bool = false,
    allow_ports: Vec<u16>,
    sandbox: bool = false,
    writable: Vec<OsText>,
    readable: Vec<OsText>,
    hidden: Vec<OsText>,
    pass_env: Vec<String>,
    allow_hosts: Vec<String>,
    // The real path of the project that a server confines its work to. A sandbox whose `cwd` is
    // in it may write all of it.
    project: OsText,
    // The variables that a server has put among the inherited ones. A sandbox gets them too.
    #[incidental] env_default_names: Vec<String>,
    // The caller has followed the links in `cwd`, `writable` and `readable`, and nobody is to do
    // so again.
    exact_paths: bool,
    // Where a sandboxed session has moved to. `cwd` stays what it may write.
    #[incidental] start_in: OsText,
    routes: [Route; 2],
    executable: OsText,
    depends_on: Vec<String>,
    priority: i32,
    labels: Box<RawValue>,
    title: OsText,
    restart: Restart = Restart::default(),
    restart_delay_s: f64 = 0.5,
    max_restarts: u32 = 5,
    port: Port,
    // False gives the program its port, and leaves it out of readiness.
    awaits_port: bool,
    ready_output: String,
    ready_http: String,
    ready_command: OsText,
    ready_timeout_s: f64 = 60.0,
    health_http: String,
    health_command: OsText,
    health_interval_s: f64 = 10.0,
    stop_command: OsText,
    watch: Vec<String>,
    watch_ignore: Vec<String>,
    // Of a stack's watched service: the files that its `env` was read from.
    #[incidental] stack_env_files: Vec<OsText>,
    // The ids of runs that must be ready, have succeeded, or merely exist before this one starts.
    // By the last, no service of a stack starts until all of them have been handed over.
    #[incidental] after_ready: Vec<String>,
    #[incidental] after_success: Vec<String>,
    #[incidental] after_stored: String,
}

impl RunSpec {
    /// The entries that the request lays over the inherited ones. A later one wins.
    pub(crate) fn variables(&self) -> impl Iterator<Item = &OsText> {
        self.env_from_file.iter().flatten().chain(&self.env)
    }

    pub(crate) fn directory(&self) -> Option<&OsText> {
        self.start_in.as_ref().or(self.cwd.as_ref())
    }

    /// Where `cwd_link` leads now. If that is nowhere, a start there says so.
    pub(crate) fn linked_directory(&self) -> Option<OsText> {
        let link = self.cwd_link.as_ref()?;
        Some(link.as_path().canonicalize().map_or_else(|_| link.clone(), |it| it.as_path().into()))
    }

    /// A sandboxed program may be able to switch the link itself.
    pub(crate) fn stays_in_its_directory(&self) -> bool {
        self.is_sandboxed() || self.pins_cwd == Some(true)
    }

    pub(crate) fn is_sandboxed(&self) -> bool {
        self.sandbox == Some(true)
    }

    /// The server's `project`, if the run starts in it.
    pub(crate) fn project_of_cwd(&self) -> Option<&OsText> {
        let cwd = self.cwd.as_ref()?.as_path();
        self.project.as_ref().filter(|project| cwd.starts_with(project.as_path()))
    }

    pub(crate) fn is_confined(&self) -> bool {
        self.is_sandboxed() || self.no_network == Some(true)
    }

    pub(crate) fn max_file_bytes(&self) -> Option<u64> {
        self.max_file_mb.map(bytes_of_mebibytes)
    }

    pub(crate) fn max_stack_bytes(&self) -> Option<u64> {
        self.max_stack_mb.map(bytes_of_mebibytes)
    }

    /// A restart needs an empty tree, and so does the removal of a scratch directory.
    pub(crate) fn kills_leftovers_by_default(&self) -> bool {
        self.restarts() || self.scratch()
    }

    pub(crate) fn timeout(&self) -> Option<Duration> {
        self.timeout_s.filter(|&limit| limit > 0.0).map(seconds)
    }

    pub(crate) fn idle_timeout(&self) -> Option<Duration> {
        self.idle_timeout_s.filter(|&limit| limit > 0.0).map(seconds)
    }

    pub(crate) fn kill_after(&self) -> Duration {
        seconds(self.kill_after_s())
    }

    pub(crate) fn linger(&self) -> Duration {
        seconds(self.linger_s())
    }

    pub(crate) fn restarts(&self) -> bool {
        self.restart.is_some_and(|restart| restart != Restart::Never) || self.watches()
    }

    pub(crate) fn watches(&self) -> bool {
        self.watch.as_ref().is_some_and(|globs| !globs.is_empty())
    }

    /// Whether its status tells of readiness.
    pub(crate) fn is_service(&self) -> bool {
        self.restarts()
            || self.port.is_some()
            || self.ready_output.is_some()
            || self.ready_command.is_some()
            || self.health_command.is_some()
    }

    pub(crate) fn awaits_other_runs(&self) -> bool {
        self.after_ready.is_some() || self.after_success.is_some() || self.after_stored.is_some()
    }

    pub(crate) fn output_cap(&self) -> u64 {
        self.max_output_bytes()
    }

    pub(crate) fn ends_with_owner(&self) -> bool {
        matches!(self.lifetime, Some(Lifetime::Owner | Lifetime::Foreground))
    }

    pub(crate) fn missing_owner(&self) -> crate::Error {
        let pid = self.owner_pid.unwrap_or_default();
        let hint = "Give the pid of a live process on the machine where the work runs.";
        crate::Error::invalid(format!("owner_pid: there is no process {pid}"), hint)
    }

    pub(crate) fn size(&self) -> (u16, u16) {
        (self.rows(), self.cols())
    }

    /// The request with its defaults left unsaid, so that two spellings of it compare equal.
    pub(crate) fn canonical(&self) -> Self {
        Self {
            // A command that has moved its session is still the same request.
            cwd: self.cwd_in_session.clone().or_else(|| self.cwd.clone()),
            leftovers: self
                .leftovers
                .filter(|&it| it != Leftovers::Kill || !self.kills_leftovers_by_default()),
            exact_paths: self.exact_paths.filter(|_| self.is_sandboxed()),
            ..self.without_defaults_and_incidentals()
        }
    }

    /// What keys and names compare, by [`is_same_request`]. `hash` gives the fingerprint of a
    /// request with these fields.
    ///
    /// The first word stands for the request. The others are the fingerprints that formats 1 and 2
    /// stored for it, when the defaults of an ending were different.
    pub(crate) fn identity_by(&self, hash: impl Fn(Self) -> String) -> String {
        let canonical = self.canonical();
        let lifetime = canonical.lifetime.map(|_| Lifetime::Owner);
        let canonical = Self { lifetime, ..canonical };

        let usual_linger_s = if self.leftovers == Some(Leftovers::Keep) { 1.0 } else { 10.0 };
        let as_stored_before = |stop_order| Self {
            leftovers: unless(self.leftovers, Leftovers::Kill),
            linger_s: unless(self.linger_s, usual_linger_s),
            stop_order: unless(Some(stop_order), StopOrder::Together),
            ..canonical.clone()
        };
        let orders = [StopOrder::Together, StopOrder::ParentsFirst].into_iter();
        let orders = orders.filter(|&order| self.stop_order.is_none_or(|own| own == order));
        let older = orders.map(|order| hash(as_stored_before(order)));

        [hash(canonical.clone())].into_iter().chain(older).collect::<Vec<_>>().join(" ")
    }

    pub(crate) fn identity(&self) -> String {
        self.identity_by(|spec| fingerprint(&spec))
    }
}

fn bytes_of_mebibytes(mebibytes: f64) -> u64 {
    (mebibytes * f64::from(1 << 20)) as u64
}

fn unless<T: PartialEq>(value: Option<T>, default: T) -> Option<T> {
    value.filter(|value| *value != default)
}

/// Compares two plain fingerprints, or two results of [`RunSpec::identity_by`].
pub(crate) fn is_same_request(stored: &str, asked: &str) -> bool {
    match (stored.split_once(' '), asked.split_once(' ')) {
        (Some((stored, _)), Some((asked, _))) => stored == asked,
        (None, Some((_, older))) => older.split(' ').any(|word| word == stored),
        (_, None) => stored == asked,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Halt {
    Soon,
    Now,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Those after `;` are left out at their default, which keeps the fingerprints of format 1.
macro_rules! batch_options {
    ($($first:ident: $first_type:ty,)* ; $($field:ident: $type:ty,)*) => {
        #[derive(Clone, Debug, Default, Serialize, Deserialize)]
        #[serde(default)]
        pub struct BatchOptions {
            pub defaults: RunSpec,
            $(pub $first: $first_type,)*
            $(#[serde(skip_serializing_if = "is_default")] pub $field: $type,)*
        }

        /// Reads [`BatchOptions`] from a request, as [`RequestedSpec`] does a run's fields.
        #[derive(Deserialize)]
        #[serde(remote = "BatchOptions", deny_unknown_fields)]
        pub struct RequestedOptions {
            #[serde(default, with = "RequestedSpec")]
            defaults: RunSpec,
            $(#[serde(default)] $first: $first_type,)*
            $(#[serde(default)] $field: $type,)*
        }
    };
}

batch_options! {
    // None for the size of the pool, or else the usable CPUs.
    concurrency: Option<u32>,
    retries: u32,
    retry_lost: bool,
    max_failures: Option<u32>,
    ;
    open: bool,
    name: Option<String>,
    // Each variable's values, by slot.
    pool: BTreeMap<String, Vec<OsText>>,
    retry_delay_s: Option<f64>,
    start_delay_s: Option<f64>,
    max_successes: Option<u32>,
    halt: Option<Halt>,
    min_free_mb: Option<f64>,
    warm: bool,
    preload: Vec<String>,
    // runward sets these two itself. A retry sets the first, in place of every task's own.
    overriding_timeout_s: Option<f64>,
    hides_slot: bool,
}

impl BatchOptions {
    pub(crate) fn is_warm(&self) -> bool {
        self.warm || !self.preload.is_empty()
    }

    pub(crate) fn pool_size(&self) -> Option<u32> {
        self.pool.values().map(|values| values.len() as u32).min()
    }
}

/// The defaults of a run's fields, a batch's options and pruning, which Python's fields show.
pub fn defaults() -> serde_json::Value {
    serde_json::json!({
        "run": RunSpec::defaults(),
        "batch": BatchOptions::default(),
        "prune": prune::Policy::default(),
    })
}

/// Clamped to a century, so that adding it to an `Instant` cannot overflow.
pub(crate) fn seconds(value: f64) -> Duration {
    Duration::try_from_secs_f64(value.min(3.2e9)).unwrap_or_default()
}

/// Identifies a request without storing it.
pub(crate) fn fingerprint(request: &impl Serialize) -> String {
    let mut hasher = Sha256::new();
    serde_json::to_writer(&mut hasher, request)
        .expect("requests serialize, and hashing cannot fail");
    format!("{:.32x}", hasher.finalize())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::plan::Tasks;

    #[test]
    fn defaults_and_incidental_fields_do_not_change_a_request() {
        let plain = RunSpec::default().identity();
        let spelled_out = RunSpec { is_repeat: Some(true), ..RunSpec::defaults() };
        assert!(is_same_request(&plain, &spelled_out.identity()));

        let other = RunSpec { kill_after_s: Some(1.0), ..RunSpec::default() };
        assert!(!is_same_request(&plain, &other.identity()));
    }

    #[test]
    fn an_unknown_field_is_refused_in_a_request_and_passed_over_in_a_record() {
        let text = r#"{"argv": ["true"], "max_disk_mb": 1}"#;
        assert!(serde_json::from_str::<RunSpec>(text).unwrap().argv.is_some());

        let refusal = Tasks::Listed(&[serde_json::from_str(text).unwrap()]).survey().err().unwrap();
        assert!(refusal.message.contains("task 0") && refusal.message.contains("max_disk_mb"));

        let options = format!(r#"{{"defaults": {text}}}"#);
        let mut reader = serde_json::Deserializer::from_str(&options);
        assert!(RequestedOptions::deserialize(&mut reader).is_err());
    }
}
