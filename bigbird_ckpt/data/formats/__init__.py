"""File formats. `readers` and `writers` each have the registry of theirs."""
