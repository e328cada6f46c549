"""What the package declares, what it imports, and what its wheel holds."""

import ast
import subprocess
import sys
import zipfile
from importlib import metadata

import pytest
import tomllib
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from sglang_guard.policy.releases import TESTED
from tests.lab.home import CHECKOUT, release_folder

PACKAGE = CHECKOUT / "sglang_guard"
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]


def by_name(lines):
    """The requirements that apply on this platform without an extra."""
    wanted = [found for found in map(Requirement, lines) if not found.marker or found.marker.evaluate({"extra": ""})]
    return {canonicalize_name(found.name): found.specifier for found in wanted}


ALWAYS = by_name(PROJECT["dependencies"])
ENGINE = by_name(PROJECT["optional-dependencies"]["engine"])
EXPOSURE = by_name(PROJECT["optional-dependencies"]["exposure"])


@pytest.fixture(scope="module")
def imported():
    """For each source file, the distributions that it imports."""
    providers = metadata.packages_distributions()
    found = {}
    for file in PACKAGE.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(file.read_text())))
        modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
        roots = {module.partition(".")[0] for module in modules} - {*sys.stdlib_module_names, "sglang_guard"}
        found[file.relative_to(PACKAGE)] = {canonicalize_name(providers.get(root, [root])[0]) for root in roots}
    return found


def test_the_declarations_are_what_the_package_imports(imported):
    assert set().union(*imported.values(), {"sglang"}, EXPOSURE) == {*ALWAYS, *ENGINE, *EXPOSURE}


def test_the_operator_tools_need_no_extra(imported):
    in_a_worker = ("engine", "kv", "policy/exchange.py", "http.py")
    needs = {
        str(file): names - ALWAYS.keys() for file, names in imported.items() if not str(file).startswith(in_a_worker)
    }
    assert {file for file, names in needs.items() if names and not file.startswith("inspect/exposure/")} == set()
    assert set().union(*needs.values()) <= EXPOSURE.keys()


def test_the_base_install_brings_neither_scipy_nor_numpy():
    found, waiting = set(), set(ALWAYS)
    while waiting:
        found.add(name := waiting.pop())
        waiting |= by_name(metadata.requires(name) or []).keys() - found
    assert ("yarl" in found, found & {"scipy", "numpy"}) == (True, set())


@pytest.mark.parametrize("release", TESTED)
def test_installing_beside_sglang_changes_no_version_and_misses_nothing(release):
    (sglang,) = metadata.distributions(name="sglang", path=[str(release_folder(release))])
    required = by_name(sglang.requires)
    assert release in ENGINE["sglang"]
    for name, floor in {**ALWAYS, **ENGINE}.items():
        if name != "sglang":
            pins = [pin.version for pin in required.get(name, ()) if pin.operator == "=="]
            assert all(version in floor for version in [*pins, metadata.version(name)]), name
    # An image is built without the extra, so SGLang must bring these itself or through what it requires.
    indirect = [by_name(metadata.requires(name) or []) for name in ENGINE.keys() & required.keys()]
    assert ENGINE.keys() - {"sglang"}.union(required, *indirect) <= {"triton"}  # only torch's GPU builds need it


def test_the_wheel_holds_the_package_and_no_lab_code(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={tmp_path}"]
    subprocess.run(build, cwd=CHECKOUT, check=True, capture_output=True)
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        files = {name: wheel.read(name) for name in wheel.namelist() if ".dist-info/" not in name}
    assert {name.partition("/")[0] for name in files} == {"sglang_guard", "sglang_guard.pth"}
    assert {
        str(file.relative_to(CHECKOUT)) for kind in ("py", "html") for file in PACKAGE.rglob(f"*.{kind}")
    } <= files.keys()
    marks = (b"GUARD_LAB", b"tests.lab", b"apt-get")
    assert [name for name, data in files.items() if "/lab/" in name or any(mark in data for mark in marks)] == []
