"""The app that each of several tokenizer workers imports: SGLang's, once this process is guarded."""

from uvicorn.importer import import_from_string

from sglang_guard.engine.hooks import patching, run
from sglang_guard.engine.processes import activation

if not activation.resume():
    raise patching.StartupRefused("this tokenizer worker did not inherit its launcher's environment")

app = import_from_string(run.current().worker_app)
