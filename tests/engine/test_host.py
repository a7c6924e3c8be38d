"""The limits that a rank really has, from control groups laid out as SLURM and Docker do."""

import pytest

from leanseg.engine import host
from leanseg.engine.memory.budget import container_room
from leanseg.engine.training.world import World


@pytest.fixture
def groups(tmp_path, monkeypatch):
    def lay_out(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path

    monkeypatch.setattr(host, "CGROUP", tmp_path)
    monkeypatch.setattr(host, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(host, "allowed_cores", lambda: set(range(12)))
    return lay_out


def test_the_memory_limit_of_a_job_above_the_process_counts(groups):
    files = {}
    for group, limit in (("slurm/job", 1000), ("slurm/job/step", "max"), ("slurm/other", 10)):
        files |= {f"{group}/memory.max": limit, f"{group}/memory.current": 700}
        files[f"{group}/memory.stat"] = "inactive_file 200"
    assert container_room(groups("0::/slurm/job/step", files)) == [500]


@pytest.mark.parametrize("folder", ["memory/docker/a:b", "memory"])  # as host and container see it
def test_control_groups_of_version_one(groups, folder):
    names = {"limit_in_bytes": 900, "usage_in_bytes": 700, "stat": "total_inactive_file 100"}
    files = {f"{folder}/memory.{name}": text for name, text in names.items()}
    assert container_room(groups("5:cpu,cpuacct:/x\n4:memory:/docker/a:b", files)) == [300]


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/cpu.max": "350000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("3:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": 200, "cpu/a/cpu.cfs_period_us": 100}, 2),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, 12),
    ],
)
def test_a_quota_limits_the_cores(groups, membership, files, cores):
    groups(membership, files)
    assert host.cores_of_rank(World().gather) == cores


@pytest.mark.parametrize(
    ("same_machine", "others", "cores"),
    [(True, range(12), 4), (True, range(12, 24), 12), (False, range(12), 12)],
)
def test_ranks_divide_only_the_cores_that_they_share(groups, same_machine, others, cores):
    def gather(own):
        return [own, *[(own[0] if same_machine else "elsewhere", set(others))] * 2]

    assert host.cores_of_rank(gather) == cores
