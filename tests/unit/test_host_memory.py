"""Reading a container's memory limit from the control group files."""

import pytest

from accumshim.microbatching.analysis.host_memory import get_cgroup_available_bytes


@pytest.mark.parametrize(
    "cgroup_entry, controller_directory, limit_filename, usage_filename, cache_prefix",
    [
        ("0::/pod/job", "", "memory.max", "memory.current", ""),
        ("4:memory:/pod/job", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ],
    ids=["cgroup_v2", "cgroup_v1"],
)
def test_memory_limit_of_parent_control_group_applies(
    cgroup_entry, controller_directory, limit_filename, usage_filename, cache_prefix, tmp_path
):
    cgroup_file = tmp_path / "cgroup"
    cgroup_file.write_text(f"3:cpu:/\n{cgroup_entry}\n")
    for group, limit in (("pod", "1000"), ("pod/job", "max")):
        group_directory = tmp_path / controller_directory / group
        group_directory.mkdir(parents=True)
        (group_directory / limit_filename).write_text(f"{limit}\n")
        (group_directory / usage_filename).write_text("700\n")
        (group_directory / "memory.stat").write_text(
            f"anon 500\n{cache_prefix}active_file 150\n{cache_prefix}inactive_file 50\n"
        )

    # The limit of 1000 bytes, minus the 700 in use, plus the 200 of reclaimable file cache.
    assert list(get_cgroup_available_bytes(cgroup_file, tmp_path)) == [500]
