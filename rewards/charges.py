"""What mistakes cost. Each built-in process reward is the credit earned so far, less this charge."""

MOST_CHARGE = 0.4
HALFWAY = 2  # this many mistakes cost half of the most


def charge(mistakes: int) -> float:
    """The cost of so many mistakes. One more always costs something, and all stay below `MOST_CHARGE`."""
    return MOST_CHARGE * mistakes / (mistakes + HALFWAY)
