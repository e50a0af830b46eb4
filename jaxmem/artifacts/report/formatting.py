"""Number formats shared by the terminal summary, the HTML report and the model card."""

import math


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


def format_metric(value: float) -> str:
    """Format a rate with three decimals, a value of 100 or more with none, and NaN as an empty string."""
    if math.isnan(value):
        return ""
    return f"{value:.3f}" if abs(value) < 100 else f"{value:,.0f}"
