"""The lines with which a long job says what it is doing."""

import re


def without_stages(standard_error):
    """Its other lines."""
    return [line for line in standard_error.splitlines() if not re.match(r"\[\d+:\d\d\] ", line)]
