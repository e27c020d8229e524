"""Scoring a retriever."""
