"""What each of Dynamo's gateway workers runs: Dynamo's own module, once this process is guarded."""

import runpy

from sglang_guard.engine.compat.front_ends import DYNAMO
from sglang_guard.engine.hooks import patching
from sglang_guard.engine.processes import activation

if __name__ == "__main__":
    if not activation.resume():
        raise patching.StartupRefused("this gateway worker did not inherit its launcher's environment")
    runpy.run_module(DYNAMO, run_name="__main__", alter_sys=True)
