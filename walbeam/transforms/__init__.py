"""The Beam transforms, and the pure functions that they run."""
