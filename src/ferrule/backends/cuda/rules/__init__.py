"""The rewrites of `legalize`: what goes to a library or a schedule, and what saves passes over memory."""
