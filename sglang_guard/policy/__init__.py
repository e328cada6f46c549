"""Decisions and state machines on plain values. Nothing here does I/O, and whatever needs the time is given a clock."""
