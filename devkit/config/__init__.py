"""What was asked for: settings, their flags, and the arithmetic of a layout."""
