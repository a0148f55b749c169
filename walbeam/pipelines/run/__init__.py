"""The life of a running subscription: connecting, subscribing and supervising."""
