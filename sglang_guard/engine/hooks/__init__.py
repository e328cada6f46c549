"""The lowest layer above compat/: how SGLang is wrapped, and what the protections of one process share."""
