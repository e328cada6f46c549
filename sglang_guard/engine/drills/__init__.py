"""Faults that a worker commits for a drill's own requests. Imported only with --guard-drills on."""
