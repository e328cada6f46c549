"""--guard-watch: settings that change while the worker runs."""
