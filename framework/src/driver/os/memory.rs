//! How much memory the process may use.

use std::path::Path;

/// The least of the limits that Linux tells of. Other systems have none of these files.
pub(crate) fn memory_limit() -> Option<usize> {
    limit_under(Path::new("/"))?.try_into().ok()
}

fn limit_under(root: &Path) -> Option<u64> {
    let machine = number_in(&root.join("proc/meminfo"), "MemTotal:").map(|kib| kib.saturating_mul(1024));
    let own = ["Max address space", "Max data size"].map(|label| number_in(&root.join("proc/self/limits"), label));
    let groups = read(&root.join("proc/self/cgroup"));
    let groups = groups.lines().filter_map(|line| limit_of_group(&root.join("sys/fs/cgroup"), line));
    own.into_iter().chain([machine]).flatten().chain(groups).min()
}

/// A limit may be set on any ancestor. A container may also see its own group as the root, under a path that it lacks.
fn limit_of_group(mount: &Path, line: &str) -> Option<u64> {
    let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
    let limits = Path::new(path).ancestors().flat_map(|group| {
        if controllers.is_empty() {
            ["memory.max", "memory.high"].map(|file| number_in(&mount.join(group).join(file), ""))
        } else if controllers.split(',').any(|name| name == "memory") {
            [number_in(&mount.join("memory").join(group).join("memory.stat"), "hierarchical_memory_limit"), None]
        } else {
            [None; 2]
        }
    });
    limits.flatten().min()
}

/// The word after `label`, unless that is one such as `max` or `unlimited`.
fn number_in(file: &Path, label: &str) -> Option<u64> {
    read(file).lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()?.parse().ok()
}

fn read(file: &Path) -> String {
    std::fs::read_to_string(file).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limit_with(files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        limit_under(root.path())
    }

    const MACHINE: (&str, &str) = ("proc/meminfo", "MemTotal:        1000 kB\nMemFree:          10 kB\n");

    #[test]
    fn without_a_limit_it_is_the_machines_memory() {
        assert_eq!(limit_with(&[]), None);
        let own = ("proc/self/limits", "Max data size      unlimited     unlimited    bytes\n");
        let files = [MACHINE, own, ("proc/self/cgroup", "0::/\n"), ("sys/fs/cgroup/memory.max", "max\n")];
        assert_eq!(limit_with(&files), Some(1_024_000));
    }

    #[test]
    fn the_soft_limits_of_the_process_count() {
        for line in ["Max data size     700    900   bytes\n", "Max address space     700    unlimited   bytes\n"] {
            assert_eq!(limit_with(&[MACHINE, ("proc/self/limits", line)]), Some(700));
        }
    }

    #[test]
    fn the_least_limit_of_a_group_and_its_ancestors_counts() {
        let own = ("proc/self/cgroup", "0::/pods/a:b/app\n");
        let loose = ("sys/fs/cgroup/pods/a:b/app/memory.max", "900\n");
        let other = ("sys/fs/cgroup/pods/other/memory.max", "1\n");
        for file in ["memory.max", "pods/a:b/memory.max", "pods/a:b/app/memory.high"] {
            let path = format!("sys/fs/cgroup/{file}");
            assert_eq!(limit_with(&[MACHINE, own, loose, other, (&path, "500\n")]), Some(500), "{file}");
        }
    }

    #[test]
    fn a_container_with_groups_of_version_1_has_its_own_at_the_root() {
        let own = ("proc/self/cgroup", "5:cpu,cpuacct:/docker/1\n4:memory:/docker/1\n0::/\n");
        let stat = ("sys/fs/cgroup/memory/memory.stat", "cache 3\nhierarchical_memory_limit 600\n");
        assert_eq!(limit_with(&[MACHINE, own, stat]), Some(600));
    }
}
