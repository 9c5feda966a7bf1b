"""The host memory that this process can still allocate."""

import contextlib
from pathlib import Path
from typing import List, NamedTuple

import psutil


class _CgroupLayout(NamedTuple):
    subdirectory: str  # of the mount point
    limit_file: str
    usage_file: str
    cache_prefix: str  # in memory.stat, of the keys for the file cache, which is reclaimable


# By the controller name in /proc/self/cgroup, which is empty for cgroup v2.
_CGROUP_LAYOUTS = {
    "": _CgroupLayout("", "memory.max", "memory.current", ""),
    "memory": _CgroupLayout("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def get_available_bytes() -> int:
    """Return the bytes that are available under the strictest of the system's and the process's limits."""
    system_bytes: int = psutil.virtual_memory().available
    return max(min(system_bytes, *get_cgroup_available_bytes(), *get_rlimit_available_bytes(), 2**62), 0)


def get_cgroup_available_bytes(
    cgroup_file: Path = Path("/proc/self/cgroup"), mount_directory: Path = Path("/sys/fs/cgroup")
) -> List[int]:
    """Return the bytes that are available under each limit of a container, which psutil does not report."""
    if not cgroup_file.exists():
        return []
    available_bytes = []
    for line in cgroup_file.read_text().splitlines():
        _, controllers, cgroup_path = line.split(":", 2)
        layouts = [_CGROUP_LAYOUTS[name] for name in controllers.split(",") if name in _CGROUP_LAYOUTS]
        for layout in layouts:
            # A limit may be set on the process's cgroup or on any of its ancestors.
            for cgroup in (Path(cgroup_path), *Path(cgroup_path).parents):
                directory = mount_directory / layout.subdirectory / cgroup.relative_to("/")
                with contextlib.suppress(OSError, ValueError):  # the cgroup is not mounted, or its limit is "max"
                    available_bytes.append(_read_available_bytes(directory, layout))
    return available_bytes


def get_rlimit_available_bytes() -> List[int]:
    """Return the bytes that are available under `ulimit -v` and `ulimit -d`, if set. Only Linux enforces them."""
    if not psutil.LINUX:
        return []
    import resource  # Windows has no such module

    usage = psutil.Process().memory_info()
    available_bytes = []
    for resource_id, used_bytes in ((resource.RLIMIT_AS, usage.vms), (resource.RLIMIT_DATA, usage.data)):
        soft_limit, _ = resource.getrlimit(resource_id)
        if soft_limit != resource.RLIM_INFINITY:
            available_bytes.append(soft_limit - used_bytes)
    return available_bytes


def _read_available_bytes(directory: Path, layout: _CgroupLayout) -> int:
    statistics = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
    cache_bytes = sum(int(statistics.get(layout.cache_prefix + key, 0)) for key in ("active_file", "inactive_file"))
    used_bytes = int((directory / layout.usage_file).read_text()) - cache_bytes
    return int((directory / layout.limit_file).read_text()) - used_bytes
