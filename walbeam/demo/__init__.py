"""Throw-away servers, and the demo that runs on them."""
