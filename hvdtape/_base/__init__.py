"""The small pieces that every layer shares."""
