"""Admission: a request that is too long, rejected or without a proper peer never enters the hand-off."""
