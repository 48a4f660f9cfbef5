"""The soak with faults: `load` sends requests, `faults` breaks the server, and `audit` checks the result."""
