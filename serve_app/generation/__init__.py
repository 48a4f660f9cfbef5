"""From a request to a prompt to events, whatever the transport."""
