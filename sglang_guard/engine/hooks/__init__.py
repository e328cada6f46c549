"""The ground: how SGLang is wrapped, and what the protections of one process share."""
