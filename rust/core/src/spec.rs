//! What to run. Python has validated these values; the defaults are defined here.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::os_text::OsText;

pub const DEFAULT_KILL_AFTER_S: f64 = 4.0;
pub const DEFAULT_MAX_OUTPUT_BYTES: u64 = 64 << 20;
pub const DEFAULT_ROWS: u16 = 24;
pub const DEFAULT_COLS: u16 = 80;
pub const MAX_TASKS: usize = 1_000_000;
/// In either direction.
pub const MAX_TERMINAL_CELLS: u16 = 1000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Lifetime {
    #[default]
    Detached,
    Owner,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Leftovers {
    #[default]
    Kill,
    Wait,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stdin {
    #[default]
    Closed,
    Pipe,
    Pty,
}

macro_rules! run_spec {
    ($($field:ident: $type:ty,)*) => {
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

        impl RunSpec {
            pub(crate) fn over(self, defaults: &Self) -> Self {
                Self {
                    env: defaults.env.iter().cloned().chain(self.env).collect(),
                    $($field: self.$field.or_else(|| defaults.$field.clone()),)*
                }
            }
        }
    };
}

run_spec! {
    argv: Vec<OsText>,
    command: OsText,
    cwd: OsText,
    clear_env: bool,
    name: String,
    timeout_s: f64,
    kill_after_s: f64,
    idle_timeout_s: f64,
    lifetime: Lifetime,
    leftovers: Leftovers,
    stdin: Stdin,
    input: OsText,
    rows: u16,
    cols: u16,
    max_output_bytes: u64,
    max_memory_mb: f64,
    max_cpu_s: f64,
    no_network: bool,
    depends_on: Vec<String>,
}

impl RunSpec {
    pub(crate) fn timeout(&self) -> Option<Duration> {
        self.timeout_s.filter(|&limit| limit > 0.0).map(seconds)
    }

    pub(crate) fn idle_timeout(&self) -> Option<Duration> {
        self.idle_timeout_s.filter(|&limit| limit > 0.0).map(seconds)
    }

    pub(crate) fn kill_after(&self) -> Duration {
        seconds(self.kill_after_s.unwrap_or(DEFAULT_KILL_AFTER_S))
    }

    pub(crate) fn output_cap(&self) -> u64 {
        self.max_output_bytes.unwrap_or(DEFAULT_MAX_OUTPUT_BYTES)
    }

    pub(crate) fn ends_with_owner(&self) -> bool {
        self.lifetime == Some(Lifetime::Owner)
    }

    pub(crate) fn size(&self) -> (u16, u16) {
        (self.rows.unwrap_or(DEFAULT_ROWS), self.cols.unwrap_or(DEFAULT_COLS))
    }

    /// The request with its defaults left unsaid, so that two spellings of it compare equal.
    pub(crate) fn canonical(&self) -> Self {
        fn unless<T: PartialEq>(value: Option<T>, default: T) -> Option<T> {
            value.filter(|value| *value != default)
        }
        Self {
            clear_env: unless(self.clear_env, false),
            timeout_s: unless(self.timeout_s, 0.0),
            kill_after_s: unless(self.kill_after_s, DEFAULT_KILL_AFTER_S),
            idle_timeout_s: unless(self.idle_timeout_s, 0.0),
            lifetime: unless(self.lifetime, Lifetime::default()),
            leftovers: unless(self.leftovers, Leftovers::default()),
            stdin: unless(self.stdin, Stdin::default()),
            rows: unless(self.rows, DEFAULT_ROWS),
            cols: unless(self.cols, DEFAULT_COLS),
            max_output_bytes: unless(self.max_output_bytes, DEFAULT_MAX_OUTPUT_BYTES),
            no_network: unless(self.no_network, false),
            ..self.clone()
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct BatchOptions {
    pub defaults: RunSpec,
    /// None for the usable CPUs.
    pub concurrency: Option<u32>,
    pub retries: u32,
    pub retry_lost: bool,
    pub max_failures: Option<u32>,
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
