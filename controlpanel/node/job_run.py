"""A Run that does one job and ends.

It is tried again only after the machine went down, or if it is a download that was killed.
"""

import contextlib
import sys
from pathlib import Path
from typing import Any

from controlpanel.llama.output import describe_exit
from controlpanel.node import launching
from controlpanel.node.attempt import Attempt, Exit
from controlpanel.node.jobs.job import DISK_FULL, PARTIAL, Job
from controlpanel.node.record import Record
from controlpanel.node.run import Machine, Run
from controlpanel.protocol import DownloadSpec, Result, State

MOST_ATTEMPTS = 50


class JobRun(Run):
    def __init__(self, folder: Path, record: Record, machine: Machine) -> None:
        super().__init__(folder, record, machine)
        self.job = Job(folder, machine.home)
        self.progress = self.job.read_progress()
        self.partial: tuple[int, Result | None] = (0, None)  # with the time of its file

    def begin(self) -> None:
        argv = [sys.executable, "-P", "-u", "-m", "controlpanel.node.jobs", str(self.folder), str(self.machine.home)]
        self.job.clear()
        self.launch(argv, launching.job_environment())

    def observe(self, attempt: Attempt) -> None:
        self.progress = self.job.read_progress()
        self.enter(State.RUNNING)

    def judge(self, ending: Exit) -> None:
        with contextlib.suppress(OSError, ValueError):
            self.record.result = self.job.read_result()
        if self.record.result:
            self.enter(State.SUCCEEDED)
        elif refusal := self.job.read_refusal():
            self.record.diagnosis = refusal if refusal.cause or refusal.lines else None
            self.fail(refusal.sentence)
        elif ending.code == DISK_FULL:
            self.fail("The node's disk is full. Free some space, and try again.")
        elif self._is_download and not 0 < (ending.code or -1) < 128 and self.record.attempt < MOST_ATTEMPTS:
            self.note(f"It {describe_exit(ending.code)}. Going on from where it was.")
            self.enter(State.QUEUED)
        else:
            self.fail(f"It {describe_exit(ending.code)}. Its log may say why.")

    @property
    def _is_download(self) -> bool:
        return isinstance(self.record.order.spec, DownloadSpec)

    @property
    def is_changing(self) -> bool:
        is_nearly_done = self.progress and (self.progress.plea or (self.progress.fraction or 0) > 0.9)
        return super().is_changing or bool(self.attempt and self._is_download and is_nearly_done)

    def particulars(self) -> dict[str, Any]:
        spec = self.record.order.spec
        shown = self.progress.model_dump() if self.progress and self.record.state is State.RUNNING else {}
        if self.progress and self.record.state in (State.STOPPING, State.STOPPED, State.FAILED):
            shown = {"fraction": self.progress.fraction}  # how much a resumed download will find there
        return shown | ({"kind": spec.kind} if spec else {}) | {"result": self.record.result or self._so_far()}

    def _so_far(self) -> Result | None:
        with contextlib.suppress(OSError, ValueError):
            if (written := (self.folder / PARTIAL).stat().st_mtime_ns) != self.partial[0]:
                self.partial = written, self.job.read_result(PARTIAL)
        return self.partial[1]
