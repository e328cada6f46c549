"""The only code that touches SGLang. The contracts in pyproject.toml say which folder may import which."""
