"""Moving definitions and sequences."""
