"""Starts real workers and routers, and sends them requests."""
