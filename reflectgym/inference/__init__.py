"""Loading models, their chat formats, sampling and scoring."""
