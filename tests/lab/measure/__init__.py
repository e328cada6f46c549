"""The programs behind the figures and tables in the manual."""
