"""The only code that touches SGLang. A folder is a protection, and a file in it is the process that it runs in."""
