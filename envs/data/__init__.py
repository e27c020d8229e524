"""What environments share whose tasks come from files."""
