"""Guard settings: the only reader of the guard's flags, variables and settings file."""

from sglang_guard.config.settings import CHECKS, LIVE, Check, Settings
from sglang_guard.config.sources import SettingsError, help_text, load, plugin_enabled

__all__ = ["CHECKS", "LIVE", "Check", "Settings", "SettingsError", "help_text", "load", "plugin_enabled"]
