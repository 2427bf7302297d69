"""Ray on loopback: the same results as in one process, whatever happens to the workers."""

import ipaddress
import os
from pathlib import Path

import psutil
import pytest
import ray
from conftest import TOYS
from ray.cluster_utils import Cluster

import harness
from harness import HarnessError, WorkFailed
from harness.api import run as session
from harness.core.errors import Unusable
from harness.core.weights import Weights, locate
from harness.engine.cluster import connection

COUNTS = ["attack", "victim", "defense", "images", "failed", "clean_correct", "flipped"]
MORTAL = """
import os, pathlib, signal

@harness.attack("mortal")
def mortal(batch, surrogate, *, folder: str, poison: str = ""):
    from mortal_helper import ROLL

    if "red/red1" in batch.ids and not os.path.exists(mark := f"{folder}/killed"):
        pathlib.Path(mark).touch()
        os.kill(os.getpid(), signal.SIGKILL)
    if poison in batch.ids:
        os._exit(1)
    pathlib.Path(f"{folder}/worker-{os.getpid()}").touch()
    return batch.images.roll(ROLL, 1)
"""


@pytest.fixture(autouse=True)
def own_token(monkeypatch):
    """Otherwise Ray would write one in the home folder."""
    monkeypatch.setenv("RAY_AUTH_TOKEN", "only-for-these-tests")


def images(workspace):
    return sorted(path.name for path in Path(workspace).rglob("*.png"))


def test_two_nodes_give_the_same_images_and_counts_though_a_worker_is_killed(
    run, plugin, tmp_path, monkeypatch, capsys
):
    plugin("ROLL = 1", "mortal_helper.py")
    source = plugin(MORTAL)
    options = {"victims": "toys", "defenses": "none,jitter+rp", "batch_size": 2, "plugin": [source]}
    options |= {"attack": "mortal,pgd", "set": {"mortal.folder": str(tmp_path), "pgd.epsilon": 6 / 255}}
    execute = session.opened

    def without_the_files(*arguments):
        """Workers must not need the driver's disk."""
        source.rename("hidden"), Path("mortal_helper.py").rename("hidden-helper")
        return execute(*arguments)

    with connection.private(), monkeypatch.context() as patch:
        patch.setattr(session, "opened", without_the_files)
        cluster = Cluster()
        try:
            for _ in range(2):
                cluster.add_node(num_cpus=1)
            spread = run(**options, cluster=cluster.address, workspace="spread")
        finally:
            cluster.shutdown()
    assert "A worker died" in capsys.readouterr().err

    Path("hidden").rename(source), Path("hidden-helper").rename("mortal_helper.py")
    assert spread[COUNTS].equals(run(**options, workspace="alone")[COUNTS])
    assert images("spread") == images("alone")
    assert not ray.is_initialized()


def test_an_audit_on_workers_counts_as_in_one_process(photos):
    options = {"epsilon": "5/255,7/255", "plugin": [TOYS], "batch_size": 4}
    alone, spread = (
        harness.audit("conv", photos, workspace=str(workers), workers=workers, **options)
        for workers in (None, 1)
    )
    counts = ["robust", "failed", "gradients_per_image", "queries"]
    assert spread[counts].equals(alone[counts])
    assert spread["robust"].tolist() == [12, 0]


def test_local_workers_stay_on_loopback_and_an_image_that_kills_them_fails_alone(
    run, plugin, tmp_path, monkeypatch
):
    plugin("ROLL = 1", "mortal_helper.py")
    (tmp_path / "killed").touch()
    seen, shutdown = [], ray.shutdown

    def look():
        for child in psutil.Process().children(recursive=True):
            seen.append(
                (" ".join(child.cmdline()), child.environ().get("RAY_AUTH_MODE"), child.net_connections())
            )
        shutdown()

    monkeypatch.setattr(ray, "shutdown", look)
    settings = {"mortal": {"folder": str(tmp_path), "poison": "red/red1"}}
    with pytest.raises(WorkFailed, match=r"its worker died.*\(red/red1") as raised:
        run("mortal", plugin=[plugin(MORTAL)], set=settings, workers=1, batch_size=4)
    assert raised.value.results[["images", "failed", "flipped"]].to_numpy().tolist() == [[11, 1, 11]]
    assert not (tmp_path / f"worker-{os.getpid()}").exists()

    assert [mode for command, mode, _ in seen if "gcs_server" in command.split(" ")[0]] == ["token"]
    assert not [command for command, _, _ in seen if "dashboard/dashboard.py" in command]
    addresses = {
        ipaddress.ip_address(end.ip)
        for *_, sockets in seen
        for each in sockets
        for end in (each.laddr, each.raddr)
        if end
    }
    assert {(getattr(each, "ipv4_mapped", None) or each).is_loopback for each in addresses} == {True}


@pytest.mark.parametrize(
    ("nodes", "workers", "device", "expected"),
    [
        ([{"CPU": 16}], 3, None, (3, 5, 0)),
        ([{"CPU": 8}, {"CPU": 4}, {}], None, None, (2, 4, 0)),
        ([{"CPU": 4}, {"CPU": 32, "GPU": 8}, {"CPU": 16, "GPU": 2}], None, None, (10, 4, 1)),
        ([{"CPU": 32, "GPU": 8}], 2, "cpu", (2, 16, 0)),
        ([{"CPU": 32, "GPU": 2}], 3, None, "3 workers need GPUs of their own, and Ray has 2"),
    ],
)
def test_workers_get_a_gpu_each_or_equal_cores(monkeypatch, nodes, workers, device, expected):
    monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": each} for each in nodes])
    if isinstance(expected, str):
        with pytest.raises(HarnessError, match=expected):
            connection.divide(workers, device)
    else:
        assert connection.divide(workers, device) == expected


@pytest.mark.parametrize(
    ("slurm", "pinned", "cores"), [(None, 64, None), ("8", 64, 8), ("8", 4, 4), (None, 4, 4)]
)
def test_workers_keep_to_the_cores_that_they_were_given(monkeypatch, slurm, pinned, cores):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", slurm or "")
    monkeypatch.delenv("SLURM_CPUS_ON_NODE", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(pinned))
    assert connection.allowed_cores() == cores


def test_a_worker_refuses_local_weights_that_are_not_the_drivers(tmp_path):
    (file := tmp_path / "weights.pt").write_bytes(b"one")
    checkpoint = locate(str(file), Weights())
    assert checkpoint.fetch_again() == file
    file.write_bytes(b"two")
    with pytest.raises(Unusable, match="Copy it to every node"):
        checkpoint.fetch_again()
