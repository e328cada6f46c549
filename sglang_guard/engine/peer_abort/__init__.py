"""Ending the other leg: when prefill or decode refuses a request, a notice ends it on the other too."""
