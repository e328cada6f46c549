"""Digest, scrub and marks of KV pages, in place. Knows nothing of SGLang or of the rest of the guard."""
