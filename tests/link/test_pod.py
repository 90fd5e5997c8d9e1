import pytest

from controlpanel import paths, pod
from controlpanel.node.gpus import Nvml
from controlpanel.node.hardware import Sampler
from controlpanel.paths import DataDir


@pytest.fixture
def on_a_pod(monkeypatch, tmp_path):
    monkeypatch.setenv("RUNPOD_POD_ID", "abc123def456gh")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("LLAMAYARD_DATA_DIR")
    monkeypatch.setattr(pod, "VOLUME", tmp_path)


def test_data_goes_to_the_volume_unless_there_is_some_already(on_a_pod, tmp_path):
    assert DataDir.current().root == tmp_path / "llamayard"
    (tmp_path / "home" / "llamayard").mkdir(parents=True)
    assert DataDir.current().root == tmp_path / "home" / "llamayard"


def test_only_on_a_pod_is_the_root_file_system_called_fleeting(on_a_pod, monkeypatch):
    folder = paths.Path("/no/such/folder")
    found = Sampler(folder, Nvml()).sample()
    assert (found.pod, found.disk.is_fleeting) == ("abc123def456gh", True)
    assert not pod.is_on_container_disk(paths.Path("/proc/volume"))
    monkeypatch.delenv("RUNPOD_POD_ID")
    assert not Sampler(folder, Nvml()).sample().disk.is_fleeting


def test_no_socket_is_put_on_a_network_volume(monkeypatch, tmp_path):
    (tmp_path / "mounts").write_text("overlay / overlay rw 0 0\nmfs#a.example:9421 /volume fuse rw 0 0\n")
    monkeypatch.setattr(paths, "MOUNTS", tmp_path / "mounts")
    remote, local = DataDir(paths.Path("/volume/yard")), DataDir(paths.Path("/volumes/yard"))
    assert (remote.is_on_network, remote.sockets.parent.name) == (True, "tmp")
    assert (local.is_on_network, local.sockets) == (False, local.runtime)
