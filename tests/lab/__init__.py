"""The local CPU cluster behind the demo, the tests and the measurements. Never imported when serving."""
