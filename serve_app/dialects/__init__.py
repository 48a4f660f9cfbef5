"""The APIs that clients speak. Each only translates to and from `generation`."""
