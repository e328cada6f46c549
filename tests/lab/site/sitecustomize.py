"""Loaded by every process of a lab worker: the shims and the injected faults that it was asked for."""

import gc
import os

if "GUARD_LAB_STOCK_GC" not in os.environ:
    gc.set_threshold(100_000)  # workers start sooner without collections during their imports

if os.environ.get("GUARD_LAB_FORK"):  # a forked process need not import torch and SGLang again
    import multiprocessing

    os.register_at_fork(before=gc.freeze)  # or the child's first collection would copy every page
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda *args, **kwargs: None

for variable in ("GUARD_LAB_RELEASE_SHIMS", "GUARD_LAB_SHIMS"):  # what the release needs, and what the shape does
    for shim in os.environ.get(variable, "").split():
        (vars(__import__("cpu_shims")) | vars(__import__("shape_shims")))[shim]()

if os.environ.get("GUARD_LAB_COPY_FAULT"):
    from tests.lab.faults import copy_faults

    __import__("hicache_shims").hicache()
    copy_faults.arm()

if os.environ.get("GUARD_LAB_SLIP"):
    from tests.lab.faults import slips

    slips.arm()

if os.environ.get("GUARD_LAB_FAULTS"):
    from tests.lab.faults import injected

    injected.arm()

if os.environ.get("GUARD_LAB_SWITCH"):
    from tests.lab.measure import switch

    switch.listen()
