"""Adapters for SGLang's servers. They make refusals earlier and statuses right; no leak depends on one."""
