"""From a request's settings and history to the draws that a backend executes."""
