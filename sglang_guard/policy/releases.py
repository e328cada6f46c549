"""The SGLang releases that the tests run against, and the version of what the two legs send each other."""

TESTED = ("0.5.18", "0.5.19", "0.5.20", "0.5.21", "0.5.22", "0.5.23", "1.0.1")
# It travels in the receipt's first cell and in the announcement of a hub's port. Raise it with any change to the
# receipt, the exchange, the digest or the identity of weights. No code reads an older format, so a peer with another
# one counts as unguarded.
FORMAT = 3
