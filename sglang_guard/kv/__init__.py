"""Kernels that work on a KV pool in place: the digest, the scrub, the marks and the ownership ledger.

They know nothing of SGLang or of the rest of the guard. They see raw bytes, so the type of the KV's numbers does not
matter. Each has a CPU path and a GPU path, which equal one reference in plain Python bit for bit. Start with pool.py.

A *buffer* is one array of the pool, such as a layer's K. A *page* has the same number in every buffer, and holds a
fixed number of tokens. A *span* is a list of pages in token order, usually one request's.
"""
