"""python -m controlpanel.node.jobs RUN_FOLDER NODE_FOLDER"""

import io
import pkgutil
import sys
from pathlib import Path

from controlpanel.errors import Refused
from controlpanel.node.jobs.job import Job
from controlpanel.node.record import Record
from controlpanel.node.run import RECORD
from controlpanel.protocol import Kind, Result

# A job's module is imported only when it runs, since some take most of a second.
PERFORMERS = {
    Kind.ADOPT: "builds:adopt",
    Kind.INSTALL: "builds:install",
    Kind.DELETE: "builds:delete",
    Kind.BUILD: "compiling:build",
    Kind.TOOLS: "compiling.toolchain:survey",
    Kind.SCAN: "scan:scan",
    Kind.STARTER: "starter:fetch",
    Kind.CONFIRM: "confirming:confirm",
    Kind.BENCH: "measuring.bench:bench",
    Kind.TUNE: "measuring.tune:tune",
    Kind.DOWNLOAD: "downloading:download",
    Kind.DISCARD: "downloading:discard",
    Kind.VERIFY: "downloading.checking:verify",
}


def perform(job: Job) -> Result:
    spec = Record.load(job.folder / RECORD).order.spec
    if spec is None or spec.kind not in PERFORMERS:
        raise Refused("This Run is not a job.")
    result: Result = pkgutil.resolve_name(f"controlpanel.node.jobs.{PERFORMERS[spec.kind]}")(spec, job)
    return result


def main(job: Job) -> int:
    """An expected failure leaves a sentence for the page. A bug leaves its traceback in the log."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # a file's name need not be text
    try:
        job.succeed(perform(job))
    except Refused as refusal:
        job.refuse(refusal)
    except OSError as error:
        job.refuse(Refused(f"{error.strerror or error}" + (f": {error.filename}" if error.filename else ".")))
    else:
        return 0
    return 1


if __name__ == "__main__":
    sys.exit(main(Job(Path(sys.argv[1]), Path(sys.argv[2]))))
