"""Operator tools. They speak HTTP and read files, and need neither torch nor SGLang."""
