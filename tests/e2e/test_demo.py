import signal
import subprocess

import psutil
import pytest

from tests.lab import home
from tests.lab.cluster.client import eventually

DEMO = [home.PYTHON, "-m", "tests.lab.measure.demo"]


@pytest.mark.full
def test_the_demo_tells_its_story_in_six_minutes():
    result = subprocess.run(DEMO, capture_output=True, text=True, timeout=360)
    assert (result.returncode, result.stdout.count("=>")) == (0, 8), result.stdout + result.stderr


@pytest.mark.full
def test_ctrl_c_leaves_nothing_running():
    def interruptible():  # a background job inherits SIGINT ignored
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(DEMO, stderr=subprocess.PIPE, text=True, preexec_fn=interruptible) as demo:
        try:
            assert eventually(lambda: len(psutil.Process(demo.pid).children(recursive=True)) >= 6, 120)
            family = psutil.Process(demo.pid).children(recursive=True)
        finally:
            demo.send_signal(signal.SIGINT)
        assert "Nothing is left running" in demo.communicate(timeout=30)[1]
    assert not [process for process in family if process.is_running() and process.status() != "zombie"]
