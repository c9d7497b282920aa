"""From a user's frame to a layout of typed columns."""
