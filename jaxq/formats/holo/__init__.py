"""holo, the content-addressed format that browsers stream."""
