"""From a source and its options to a module whose weights are on the device."""
