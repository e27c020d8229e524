"""The loop that every environment runs."""
