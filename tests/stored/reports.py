"""The runs that wrote files/reports/."""

import contextlib
import io
import json

from sglang_guard.inspect import audit, drill, exposure, probe
from tests.lab.cluster.processes import Cluster
from tests.lab.home import CHECKOUT
from tests.stored.reading import FILES

_LOGS = CHECKOUT / "tests/unit/fixtures"
_ADMIN_KEY = "made-up-admin-key"


def _report(command, *arguments):
    with contextlib.redirect_stdout(printed := io.StringIO()):
        command.main([*map(str, arguments), "--json"])
    return json.loads(printed.getvalue())


def of_logs(folder):
    """The guarded workers' logs are of that commit too, since users keep their logs."""
    logs = [_LOGS / "audit/0.5.19-prefill.log.gz", _LOGS / "audit/0.5.19-decode.log.gz"]
    table, requests = folder / "table.csv", sorted(_LOGS.glob("exposure/0.5.19-*"))
    return {
        "audit-of-stock-logs": _report(audit, *logs, "--require=write-check"),
        "audit-of-guarded-logs": _report(audit, *sorted(FILES.glob("logs/*"))),
        "exposure": _report(exposure, "--pool=512", f"--csv={table}", *requests),
        "exposure-columns": table.read_text("utf-8-sig").splitlines()[0].split(","),
    }


def of_a_fleet(folder):
    (key := folder / "admin-key").write_text(_ADMIN_KEY)
    flags = f"--guard-pool clamp --guard-write-check on --guard-drills on --admin-api-key {_ADMIN_KEY} "
    flags += f"--guard-tenant-source authorization --guard-tenant-secret-file {FILES}/tenants/secret"
    with Cluster("0.5.19") as cluster:
        workers = [cluster.worker(role, f"{flags} --enable-cache-report") for role in ("prefill", "decode")]
        url = cluster.router("sglang-router", *workers).url
        return {
            "audit": _report(audit, url),
            "drill": _report(drill, url, "--send-key-to-workers", f"--admin-key-file={key}"),
            "probe": _report(probe, url, "--timing-samples=12", "--api-key=aster", "--api-key=birch"),
        }
