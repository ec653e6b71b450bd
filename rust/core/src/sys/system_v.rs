//! System V's shared memory, semaphores and message queues, as far as the broker handles them.

use std::ffi::c_int;
use std::ptr::null_mut;

use rustix::io::Result;

use super::notify::last_error;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    Memory,
    Semaphores,
    Queue,
}

fn outcome(result: c_int) -> Result<c_int> {
    if result == -1 { Err(last_error()) } else { Ok(result) }
}

/// Returns the object's id. `size` counts bytes or semaphores.
pub fn get(kind: Kind, key: i32, size: u64, flags: i32) -> Result<i32> {
    // SAFETY: none of these takes a pointer.
    outcome(unsafe {
        match kind {
            Kind::Memory => libc::shmget(key, size as usize, flags),
            Kind::Semaphores => libc::semget(key, size as c_int, flags),
            Kind::Queue => libc::msgget(key, flags),
        }
    })
}

pub fn remove(kind: Kind, id: i32) -> Result<()> {
    // SAFETY: this command uses no pointer.
    let result = unsafe {
        match kind {
            Kind::Memory => libc::shmctl(id, libc::IPC_RMID, null_mut()),
            Kind::Semaphores => libc::semctl(id, 0, libc::IPC_RMID),
            Kind::Queue => libc::msgctl(id, libc::IPC_RMID, null_mut()),
        }
    };
    outcome(result).map(drop)
}

/// The pid of the process that made a segment of shared memory.
pub fn maker_of_segment(id: i32) -> Result<i32> {
    // SAFETY: all zeroes is a valid `shmid_ds`, which the kernel fills in.
    unsafe {
        let mut found: libc::shmid_ds = std::mem::zeroed();
        outcome(libc::shmctl(id, libc::IPC_STAT, &raw mut found)).map(|_| found.shm_cpid)
    }
}
