"""Training the tool retriever."""
