"""The local CPU cluster behind the demo, the tests and the measurements. Never imported when serving.

It differs from production in these ways:

- Except for SmolLM2, the models are random and have two layers. Their output is nonsense, but depends on the whole
  context, so a wrong page changes it.
- All releases share one environment with torch 2.13.0. From 0.5.22 on, SGLang itself asks for a newer one.
- `sgl_kernel` has no CPU build, so a stand-in lets SGLang import it. Some releases and shapes need the shims in site/,
  which touch only attention and device code.
- To start sooner, most workers are forks of a process that has imported the large libraries, and fork their own
  processes. Workers start as in production in the demo and the benchmark, and in the tests of installation, the plugin,
  several tokenizers, and data and pipeline parallelism.
- Faults are injected beneath the guard, in the same way on stock and guarded workers.
"""
