"""Tools that read a corpus of passages."""
