//! The host: who it is, how busy it is, and how much of it this process may use.

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::Root;

#[derive(Clone, Debug, Default)]
pub struct Host {
    pub name: String,
    pub product: Option<String>,
    pub serial: Option<String>,
    pub kernel: Option<String>,
    pub processor: Option<String>,
    pub memory_bytes: Option<u64>,
}

/// Counters since boot.
#[derive(Clone, Copy, Debug)]
pub struct Activity {
    pub busy_ticks: u64,
    pub all_ticks: u64,
    /// Sent and received, on every interface but loopback.
    pub network_bytes: u64,
}

fn numbers(text: &str) -> Vec<u64> {
    text.split_whitespace().filter_map(|word| word.parse().ok()).collect()
}

impl Root {
    fn memory_field(&self, key: &str) -> Option<u64> {
        numbers(&self.field("proc/meminfo", key)?).first()?.checked_mul(1024)
    }

    pub fn host(&self) -> Host {
        Host {
            name: self.text("proc/sys/kernel/hostname").unwrap_or_else(|| "unnamed".into()),
            product: self.text("sys/class/dmi/id/product_name"),
            serial: self.text("sys/class/dmi/id/product_serial"),
            kernel: self.text("proc/sys/kernel/osrelease"),
            processor: self.field("proc/cpuinfo", "model name"),
            memory_bytes: self.memory_field("MemTotal"),
        }
    }

    pub fn activity(&self) -> Option<Activity> {
        // User, nice, system, idle, I/O wait, interrupts, soft interrupts, stolen.
        let ticks = numbers(self.text("proc/stat")?.lines().next()?);
        let all_ticks: u64 = ticks.get(..8)?.iter().sum();
        let interfaces = self.text("proc/net/dev").unwrap_or_default();
        let traffic =
            interfaces.lines().filter_map(|line| line.split_once(':')).filter(|(name, _)| name.trim() != "lo");
        let network_bytes = traffic.map(|(_, counters)| numbers(counters).iter().step_by(8).sum::<u64>()).sum();
        Some(Activity { busy_ticks: all_ticks - ticks[3] - ticks[4], all_ticks, network_bytes })
    }

    /// What is available, or what the tightest cgroup above this process leaves.
    fn usable_memory_bytes(&self) -> Option<u64> {
        let mut usable = self.memory_field("MemAvailable")?;
        for line in self.text("proc/self/cgroup").unwrap_or_default().lines() {
            let (mount, limit, used, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
                [_, "", group] => ("sys/fs/cgroup", "memory.max", "memory.current", group),
                [_, "memory", group] => {
                    ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", group)
                }
                _ => continue,
            };
            for group in std::path::Path::new(group).ancestors() {
                let read = |name: &str| self.text(format!("{mount}{}/{name}", group.display()))?.parse::<u64>().ok();
                if let Some(limit) = read(limit) {
                    // Most of what is in use is usually page cache, which gives way.
                    usable = usable.min(limit - read(used).unwrap_or(0).min(limit / 2));
                }
            }
        }
        Some(usable)
    }
}

/// On the live machine, whatever tree the facts come from.
pub fn usable_memory_bytes() -> Option<u64> {
    Root::new(None).usable_memory_bytes()
}

pub fn allowed_cpus() -> Vec<usize> {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect()
}

/// Keeps this thread on `cpus`. Returns false, and changes nothing, where that is not allowed.
pub fn pin_to(cpus: &[usize]) -> bool {
    let mut set = CpuSet::new();
    allowed_cpus().into_iter().filter(|cpu| cpus.contains(cpu)).for_each(|cpu| set.set(cpu));
    sched_setaffinity(None, &set).is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_parent_cgroup_limits_usable_memory() {
        let folder = tempfile::tempdir().unwrap();
        for (path, text) in [
            ("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n"),
            ("proc/self/cgroup", "0::/job/step\n"),
            ("sys/fs/cgroup/job/step/memory.max", "max\n"),
            ("sys/fs/cgroup/job/memory.max", "1000000\n"),
            ("sys/fs/cgroup/job/memory.current", "250000\n"),
        ] {
            let path = folder.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        assert_eq!(Root::new(Some(folder.path())).usable_memory_bytes(), Some(750_000));
    }
}
