"""Run folders, and what is logged to them."""
