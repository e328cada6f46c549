"""Adapters for SGLang's servers. They make refusals earlier and statuses right; no protection of the KV needs one."""
