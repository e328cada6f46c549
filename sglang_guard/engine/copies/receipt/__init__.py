"""The receipt: prefill says what it sent, and decode compares that with what it reserved."""
