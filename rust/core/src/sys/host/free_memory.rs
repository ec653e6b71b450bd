//! How much memory new processes can have: the machine's, or less under a cgroup's limit.

use std::fs;
use std::path::Path;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory {
    pub total_bytes: u64,
    /// It counts cached files, which the kernel gives up when it must.
    pub free_bytes: u64,
}

/// Where one version of cgroups has its numbers.
struct Layout {
    /// As `/proc/self/cgroup` names the hierarchy.
    controller: &'static str,
    limit: &'static str,
    usage: &'static str,
    cached: [&'static str; 2],
}

const LAYOUTS: [Layout; 2] = [
    Layout {
        controller: "",
        limit: "memory.max",
        usage: "memory.current",
        cached: ["active_file", "inactive_file"],
    },
    Layout {
        controller: "memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        cached: ["total_active_file", "total_inactive_file"],
    },
];

impl Memory {
    /// None where there is no `/proc`.
    pub fn now() -> Option<Self> {
        Self::beneath(Path::new("/"))
    }

    fn beneath(root: &Path) -> Option<Self> {
        let text = fs::read_to_string(root.join("proc/meminfo")).ok()?;
        let mut least = Self {
            total_bytes: number_after(&text, "MemTotal:")? * 1024,
            free_bytes: number_after(&text, "MemAvailable:")? * 1024,
        };

        let groups = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
        for (controller, group) in
            groups.lines().filter_map(|it| it.split_once(':')?.1.split_once(":/"))
        {
            let Some(layout) = LAYOUTS.iter().find(|it| it.controller == controller) else {
                continue;
            };
            let top = root.join("sys/fs/cgroup").join(controller);
            for found in Path::new(group).ancestors().filter_map(|it| layout.read(&top.join(it))) {
                least.total_bytes = least.total_bytes.min(found.total_bytes);
                least.free_bytes = least.free_bytes.min(found.free_bytes);
            }
        }
        Some(least)
    }
}

impl Layout {
    /// None for a group that has no limit.
    fn read(&self, group: &Path) -> Option<Memory> {
        let text = |name| fs::read_to_string(group.join(name)).ok();
        let total_bytes: u64 = text(self.limit)?.trim().parse().ok()?;
        let usage: u64 = text(self.usage)?.trim().parse().ok()?;
        let stat = text("memory.stat")?;
        let cached: u64 = self.cached.iter().filter_map(|name| number_after(&stat, name)).sum();
        let free_bytes = total_bytes.saturating_sub(usage.saturating_sub(cached));
        Some(Memory { total_bytes, free_bytes })
    }
}

fn number_after(text: &str, name: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| (words.next()? == name).then(|| words.next())?)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn memory_with(files: &[(&str, &str)]) -> (u64, u64) {
        let root = tempfile::tempdir().unwrap();
        let machine = ("proc/meminfo", "MemTotal: 8 kB\nMemFree: 1 kB\nMemAvailable: 4 kB\n");
        for (name, text) in files.iter().chain([&machine]) {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let found = Memory::beneath(root.path()).unwrap();
        (found.total_bytes, found.free_bytes)
    }

    #[test]
    fn the_tightest_of_the_machine_and_the_groups_above_us_counts() {
        assert_eq!(memory_with(&[]), (8192, 4096));
        let second_version = [
            ("proc/self/cgroup", "0::/a/b\n"),
            ("sys/fs/cgroup/a/b/memory.max", "max\n"),
            ("sys/fs/cgroup/a/memory.max", "3000\n"),
            ("sys/fs/cgroup/a/memory.current", "2900\n"),
            ("sys/fs/cgroup/a/memory.stat", "inactive_file 20\nactive_file 3\n"),
        ];
        assert_eq!(memory_with(&second_version), (3000, 123));

        // A container sees its own group as the top, though its path is the host's.
        let first_version = [
            ("proc/self/cgroup", "5:cpu:/docker/1\n4:memory:/docker/1\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "6000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "5500\n"),
            ("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 50\n"),
        ];
        assert_eq!(memory_with(&first_version), (6000, 550));
    }
}
