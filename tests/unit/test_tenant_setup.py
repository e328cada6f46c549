"""The tenant files as people save them, the settings that do not go together, and the manual's commands."""

import hashlib
import os
import re
import subprocess
from types import SimpleNamespace

import pytest

from sglang_guard.config import Settings
from sglang_guard.engine.hooks.patching import StartupRefused
from sglang_guard.engine.processes import preflight
from sglang_guard.engine.tenants import setup
from tests.lab.home import CHECKOUT

SECRET = "made-up-secret-0123456789abcdef-0123456789"
CONTENTS = {
    "tenant_secret_file": f"{SECRET}\n",
    "tenant_signing_key_file": f"{'old-key' * 5}\n\n{'new-key' * 5}\n",
    "tenant_groups_file": f"# équipes\n{hashlib.sha256(b'one').hexdigest()}  équipe\n",
    "public_prefix": "Répondez\nbrièvement.\n",
}


def load(folder, source="header:x-tenant", save=str.encode, **changed):
    paths = {}
    for setting, content in {**CONTENTS, **changed}.items():
        if content is not None:
            (folder / setting).write_bytes(save(content) if isinstance(content, str) else content)
            paths[setting] = (str(folder / setting),) if setting == "public_prefix" else str(folder / setting)
    return setup.load(Settings(tenant_source=source, **paths))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_files_read_the_same_however_they_were_saved(tmp_path, encoding, line_end):
    clean = load(tmp_path, save=lambda text: text.rstrip().encode())
    saved = load(tmp_path, save=lambda text: text.replace("\n", line_end).encode(encoding))
    assert saved.secret.fingerprint() == clean.secret.fingerprint()
    assert saved.identifier == clean.identifier
    assert (list(saved.declared.values()), len(saved.identifier.signing_keys)) == (["Répondez\nbrièvement."], 2)
    assert not re.search("made-up|key|quipe", repr(saved))


def test_a_secret_may_be_random_bytes(tmp_path):
    one, other = (load(tmp_path, tenant_secret_file=b"\xff" * 31 + last) for last in (b"\n", b" "))
    assert one.secret.fingerprint() != other.secret.fingerprint()


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"tenant_secret_file": ""}, "too short"),
        ({"tenant_secret_file": f"{SECRET[:31]}\n"}, "too short: it needs at least 32 bytes"),
        ({"tenant_secret_file": SECRET * 100}, "limit of 4 KiB"),
        ({"tenant_signing_key_file": "\n"}, "signing-key-file .* too short"),
        ({"tenant_signing_key_file": SECRET}, "must differ from the tenant secret"),
        ({"source": "authorization"}, "needs --guard-tenant-source header:NAME"),
        ({"tenant_groups_file": f"{SECRET} team"}, "groups-file .* line 1"),
        ({"public_prefix": "brièvement".encode("cp1252")}, "public-prefix .* save it as UTF-8"),
    ],
)
def test_a_bad_file_is_named_and_not_shown(tmp_path, changes, complaint):
    with pytest.raises(StartupRefused, match=complaint) as refusal:
        load(tmp_path, **changes)
    assert "made-up" not in str(refusal.value)


def test_a_missing_secret_is_named(tmp_path):
    with pytest.raises(StartupRefused, match="absent': cannot read it: No such file"):
        setup.load(Settings(tenant_source="authorization", tenant_secret_file=f"{tmp_path}/absent"))


@pytest.mark.parametrize(
    ("source", "setting"),
    [
        ("none", {"tenant_secret_file": "x"}),
        ("none", {"tenant_missing": "reject"}),
        ("none", {"public_prefix": ("x",)}),
        ("auto", {"tenant_signing_key_file": "x"}),
        ("auto", {"tenant_groups_file": "x"}),
    ],
    ids=str,
)
def test_a_tenant_setting_that_would_do_nothing_is_refused(source, setting):
    with pytest.raises(StartupRefused, match=f"does nothing with --guard-tenant-source {source}"):
        preflight.check_tenants(Settings(tenant_source=source, **setting), SimpleNamespace())


@pytest.mark.parametrize("setting", [*CONTENTS, "tenant_revoked_file"])
def test_a_pipe_is_refused_since_only_one_process_could_read_it(tmp_path, setting):
    os.mkfifo(path := f"{tmp_path}/pipe")
    (keys := tmp_path / "keys").write_text(CONTENTS["tenant_signing_key_file"])
    files = {"tenant_signing_key_file": str(keys), setting: (path,) if setting == "public_prefix" else path}
    settings = Settings(tenant_source="cache-salt", **files)
    with pytest.raises(StartupRefused, match=f"--guard-{setting.replace('_', '-')} .*it is a pipe"):
        setup.load(settings)


def test_the_manuals_commands_make_files_and_headers_that_work(tmp_path):
    blocks = re.findall(r"```sh\n(.*?)```", (CHECKOUT / "docs/tenants.md").read_text(), re.S)
    script = "\n".join(line for block in blocks for line in block.splitlines() if re.search("openssl|sha256sum", line))
    shell = ["bash", "-euc", f"CREDENTIAL=made-up-key; TENANT=acme\n{script}"]
    header = subprocess.run(shell, cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    name, _, value = header.strip().partition(": ")

    def identifier(source, **files):
        files = {setting: str(tmp_path / file) for setting, file in {"tenant_secret_file": "secret", **files}.items()}
        return setup.load(Settings(tenant_source=source, **files)).identifier

    assert identifier(f"header:{name}", tenant_signing_key_file="signing-key").tenant([value]) == b"single acme"
    assert identifier("authorization", tenant_groups_file="groups").tenant(["Bearer made-up-key"]) == b"group acme"
