"""One module for each group of routes. They only translate."""
