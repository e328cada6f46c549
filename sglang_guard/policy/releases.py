"""The SGLang releases that the tests run against, and the version of what the two legs send each other."""

TESTED = ("0.5.18", "0.5.19", "0.5.20", "0.5.21", "0.5.22", "0.5.23", "1.0.1")
# Raise this with any change to receipts, digests or the exchange. A peer with another counts as unguarded.
FORMAT = 3
