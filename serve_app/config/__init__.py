"""Options, declared once, and how flags, variables and files set them."""
