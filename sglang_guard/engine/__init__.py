"""The only code that touches SGLang. docs/internals.md says which folder does what, and which may import which."""
