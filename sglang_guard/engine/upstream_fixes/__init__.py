"""Bugs with which one request ends or stalls SGLang. A hook's `fixed_in` names the first release that needs no fix."""
