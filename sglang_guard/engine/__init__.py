"""The only code that touches SGLang: one module per guard, each with its list of patches."""
