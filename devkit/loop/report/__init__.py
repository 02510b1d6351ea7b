"""Log lines, metrics, trackers and profiles."""
