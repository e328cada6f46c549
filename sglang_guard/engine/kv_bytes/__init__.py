"""The protections that touch KV memory. They are imported only when a setting turns them on."""
