"""The protections that touch KV memory: the write check, scrub and the digest."""
