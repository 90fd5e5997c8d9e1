import subprocess
import sys
from types import SimpleNamespace

import pytest

from controlpanel.node.gpus import Nvml
from controlpanel.node.jobs.measuring import gauge

BUSY = "import time\nwhile time.process_time() < 0.5: pass"


@pytest.mark.parametrize("in_a_container", [False, True])
def test_other_programs_disturb_a_figure(tmp_path, monkeypatch, in_a_container):
    monkeypatch.setattr(gauge, "IN_A_CONTAINER", in_a_container)
    monkeypatch.setattr(gauge, "disturbing_load", lambda: 0.05)  # the other tests may leave it little of a core
    watching = gauge.Gauge(SimpleNamespace(pid=None, run=None, requests=[]), Nvml(), tmp_path / "job")
    script = f"{BUSY}\nprint(flush=True)\ninput()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        with watching.listening():
            other.stdout.readline()
        other.communicate(b"\n")
    assert watching.disturbance.startswith("Other programs used")
