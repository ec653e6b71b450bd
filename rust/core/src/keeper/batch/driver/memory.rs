//! `min_free_mb`: no task starts while the machine is short of memory.

use std::time::{Duration, Instant};

use super::Keeper;
use crate::keeper::batch::events::Event;
use crate::sys::host::Memory;

/// Nothing announces that memory has been freed.
const LOOK_EVERY: Duration = Duration::from_millis(100);
const MIB: f64 = 1_048_576.0;

impl Keeper {
    pub(super) fn waits_for_memory(&mut self) -> bool {
        let Some(least_mb) = self.round.plan.header.options.min_free_mb else { return false };
        let Some(Memory { total_bytes, free_bytes }) = Memory::now() else {
            self.step(Event::GiveUp(
                "min_free_mb needs /proc/meminfo, which cannot be read".into(),
            ));
            return true;
        };
        if free_bytes as f64 >= least_mb * MIB {
            return false;
        }

        let total_mb = total_bytes as f64 / MIB;
        if least_mb >= total_mb {
            let reason =
                format!("min_free_mb is {least_mb}, and there is only {total_mb:.0} MiB of memory");
            self.step(Event::GiveUp(reason));
        } else {
            self.round.warn(format!(
                "tasks had to wait until {least_mb} MiB of memory was free (min_free_mb)"
            ));
            self.obey_effects(Vec::new());
            self.memory_check = Some(Instant::now() + LOOK_EVERY);
        }
        true
    }
}
