"""The SGLang releases that the tests run against."""

TESTED = ("0.5.18", "0.5.19", "0.5.20", "0.5.21", "0.5.22", "0.5.23", "1.0.1")
