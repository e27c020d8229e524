"""Scoring a policy or a retriever, and comparing and reporting the scores."""
