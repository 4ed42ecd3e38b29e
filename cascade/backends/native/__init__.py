"""The fast simulator: a compiled discrete-event loop over arrivals, transfers and steps."""
