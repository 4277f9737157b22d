"""Run the rows of all clients together, a step at a time. Start with scheduler.py."""
