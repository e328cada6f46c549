"""A copy counts only if its receipt matches and its pages were filled."""
