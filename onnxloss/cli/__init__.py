"""One thin file for each command. It turns flags into option values, calls a job, and prints the result.

Each imports its job only as it runs, so that --help answers at once.
"""
