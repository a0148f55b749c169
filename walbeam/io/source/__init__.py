"""Reading from the publisher: slots, publications and the stream of changes."""
