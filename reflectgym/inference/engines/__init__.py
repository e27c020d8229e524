"""The engines that sample tokens."""
